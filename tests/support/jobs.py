"""A tiny training job, and reading what it wrote."""

import json

from safetensors.torch import load_file

from pvminer_fast.config import Config
from pvminer_fast.config.schema import merge


def tiny_job(model, output_dir, data, settings):
    """Six steps on the five examples of `pairs`."""
    base = {
        "model": str(model),
        "output_dir": output_dir,
        "data": {"train": data, "validation": data},
        "lora": {"rank": 4, "alpha": 6},
        "training": {"epochs": 2, "examples_per_step": 2, "learning_rate": 3e-3, "precision": "fp32"},
    }
    return Config.model_validate(merge(base, settings))


def saved(config):
    path = config.output_dir.with_suffix(".yaml")
    path.write_text(config.model_dump_json())
    return path


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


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
