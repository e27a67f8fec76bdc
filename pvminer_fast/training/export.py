"""Merging an adapter into its base, one shard at a time, so that a 70B model needs no large host."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import LoraConfig
from pvminer_fast.errors import UserError
from pvminer_fast.planning.shapes import ModelShape
from pvminer_fast.source import ModelSource
from pvminer_fast.storage import atomic
from pvminer_fast.training.adapter import PROJECTIONS, AdapterLayout

RECORD = "export.json"  # lists the files written, so that only an earlier export is ever replaced
_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def adapter_merger(source: ModelSource) -> Callable[[str, Tensor], Tensor]:
    """A function from a base weight's name and value to its value with the adapter, in fp32 where that changes it."""
    if source.adapter is None:
        return lambda name, weight: weight
    shape = ModelShape.from_config(source.config.to_dict())
    layout = AdapterLayout.resolve(shape, LoraConfig(), source.adapter_config)
    assert layout is not None
    tensors = layout.named(layout.load(source.adapter))

    def merge(name: str, weight: Tensor) -> Tensor:
        keys = [f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight" for side in "BA"]
        if keys[0] not in tensors:
            return weight
        return torch.addmm(weight.float(), *(tensors[key].to(weight.device) for key in keys), alpha=layout.scale)

    return merge


def export(model: str, output: Path, dtype: str = "auto") -> None:
    """Write `model` as a transformers model. Weights are merged in fp32 and cast once; `auto` is the base's type."""
    tokenizer = ChatTokenizer.load(model)
    source = tokenizer.source
    _check_output(output, source)
    source.check_trainable()
    merge, shards = adapter_merger(source), source.fetch_weights()
    with atomic(output.resolve()) as folder:
        folder.mkdir()
        index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
        for shard in tqdm(shards, "export", unit="shard", disable=len(shards) == 1):
            weights = load_file(shard)
            for name, weight in weights.items():
                weights[name] = merge(name, weight).to(_DTYPES[dtype] or weight.dtype)
                index["metadata"]["total_size"] += weights[name].nbytes
                index["weight_map"][name] = shard.name
            save_file(weights, folder / shard.name, {"format": "pt"})
            del weights
        layers = range(source.config.num_hidden_layers)
        expected = {f"model.layers.{layer}.{name}.weight" for layer in layers for name in PROJECTIONS}
        if missing := sorted(expected - index["weight_map"].keys()):
            raise UserError(f"model: {source.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
        if len(shards) > 1:
            _write_json(folder / "model.safetensors.index.json", index)
        _write_settings(folder, tokenizer, _DTYPES[dtype])
        _write_json(folder / RECORD, {"format_version": 1, "files": sorted(item.name for item in folder.iterdir())})


def _check_output(output: Path, source: ModelSource) -> None:
    if not output.exists():
        return
    if output.resolve() in (source.base, source.adapter):
        raise UserError(f"{output} is also the input. Give the output another name.")
    try:
        present = {item.name for item in output.iterdir()}
        ours = not present or present <= {RECORD, *json.loads((output / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        ours = False
    if not ours:
        raise UserError(f"{output} holds files that `export` did not write. Give a new folder.")


def _write_settings(folder: Path, chat: ChatTokenizer, dtype: torch.dtype | None) -> None:
    """With these, any server builds the prompt that training built, decodes greedily and stops at the turn's end."""
    config = json.loads((chat.source.base / "config.json").read_bytes())
    if dtype:
        config |= dict.fromkeys({"dtype", *config.keys() & {"torch_dtype"}}, str(dtype).removeprefix("torch."))
    _write_json(folder / "config.json", config)
    ends = chat.stop_ids
    _write_json(folder / "generation_config.json", {"do_sample": False, "eos_token_id": ends, "pad_token_id": ends[0]})
    chat.tokenizer.save_pretrained(folder)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
