"""Merging an adapter into its base, one shard at a time, so that a 70B model needs no large host."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import refuse_overwrite
from pvminer_fast.files.storage import atomic
from pvminer_fast.models.families import family_of
from pvminer_fast.models.merging import adapter_merger

RECORD = "export.json"  # lists the files written, so that only an earlier export is ever replaced
_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def export(model: str, output: Path, dtype: str = "auto") -> None:
    """Write `model` as a transformers model. Weights are merged in fp32 and cast once; `auto` is the base's type."""
    tokenizer = ChatTokenizer.load(model)
    source = tokenizer.source
    refuse_overwrite(output, _is_export, "Give a new folder.", [source.base, source.adapter])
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
        family, layers = family_of(source.config.model_type), range(source.config.num_hidden_layers)
        expected = {f"{family.path(layer, name)}.weight" for layer in layers for name in family.projections}
        if missing := sorted(expected - index["weight_map"].keys()):
            raise UserError(f"model: {source.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
        if len(shards) > 1:
            _write_json(folder / "model.safetensors.index.json", index)
        _write_settings(folder, tokenizer, _DTYPES[dtype])
        _write_json(folder / RECORD, {"format_version": 1, "files": sorted(item.name for item in folder.iterdir())})


def _is_export(folder: Path) -> bool:
    try:
        present = {item.name for item in folder.iterdir()}
        return not present or present <= {RECORD, *json.loads((folder / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        return False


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
