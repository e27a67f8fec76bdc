"""Reading what a training job wrote."""

import json

from safetensors.torch import load_file


def lines(config, name="metrics"):
    return [json.loads(line) for line in (config.output_dir / f"{name}.jsonl").read_text().splitlines()]


def losses(config, name="metrics"):
    found = {line["step"]: line["loss"] for line in lines(config, name)}
    assert len(found) == len(lines(config, name))
    return found


def weights(config):
    return load_file(
        config.output_dir / ("adapter/adapter_model.safetensors" if config.lora else "model/model.safetensors")
    )
