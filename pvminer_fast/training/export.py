"""Merging an adapter into its base, one shard at a time, so that a 70B model needs no large host."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from pvminer_fast.config.pipeline import VoteRule
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import refuse_overwrite
from pvminer_fast.files.storage import atomic
from pvminer_fast.models import nf4
from pvminer_fast.models.chat import ChatTemplate
from pvminer_fast.models.identity import Identity
from pvminer_fast.models.merging import Merger
from pvminer_fast.models.multimodal import text_name
from pvminer_fast.models.portable import write_json, write_settings
from pvminer_fast.models.record import EXPORT_FILE
from pvminer_fast.models.source import ModelSource, is_mxfp4
from pvminer_fast.models.support import INDEX_FILE, SINGLE_FILE, check_supported, weight_files
from pvminer_fast.models.weights import shards

_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def export(
    model: str, output: Path, dtype: str = "auto", base: str | None = None, vote: VoteRule | None = None
) -> None:
    """Write `model` as a transformers model. Weights are merged in fp32 and cast once; `auto` is the base's type."""
    source = ModelSource.resolve(model, base)
    refuse_overwrite(output, _is_export, "Give a new folder.", [source.base, source.adapter])
    shape, files, chat = check_supported(source), weight_files(source), ChatTemplate(source)
    expected = {f"{shape.path(*projection)}.weight" for projection in shape.projections}
    if missing := sorted(expected - {text_name(name) for names in files.values() for name in names}):
        raise UserError(f"model: {source.base_name} lacks {len(missing)} weights, such as {missing[0]}.")
    if source.adapter and source.record:
        Identity.of(source)  # refuses another base
    merge, rounds = Merger(source), source.in_nf4 and not source.stored_in_nf4
    with atomic(output.resolve()) as folder:
        folder.mkdir()
        index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
        for number, weights in enumerate(
            tqdm(_unpacked_shards(source), "export", len(files), unit="shard", disable=len(files) == 1), 1
        ):
            file = SINGLE_FILE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
            for name, weight in weights.items():
                trained_on = nf4.rounded(weight) if rounds and text_name(name) in expected else weight
                if weight.is_floating_point():  # MXFP4's experts stay as they are
                    weights[name] = merge(text_name(name), trained_on).to(_DTYPES[dtype] or weight.dtype)
                index["metadata"]["total_size"] += weights[name].nbytes
                index["weight_map"][name] = file
            save_file(weights, folder / file, {"format": "pt"})
            weights.clear()
        if len(files) > 1:
            write_json(folder / INDEX_FILE, index)
        write_settings(folder, chat, _DTYPES[dtype], quantised=is_mxfp4(source.settings))
        if source.record:
            source.record.model_copy(update={"base": None, "quantize": None, "vote": vote or source.record.vote}).write(
                folder
            )
        write_json(folder / EXPORT_FILE, {"format_version": 1, "files": sorted(item.name for item in folder.iterdir())})


def _unpacked_shards(source: ModelSource) -> Iterator[dict[str, Tensor]]:
    """With any weights that are stored in NF4 dequantised. A weight's scales may lie in the next file."""
    if not source.stored_in_nf4:
        yield from shards(source)
        return
    every = {name: tensor for tensors in shards(source) for name, tensor in tensors.items()}
    packed = nf4.stored_weights(every)
    for names in weight_files(source).values():
        kept = [name for name in names if name.partition(".weight.")[0] + ".weight" not in packed]
        yield {name: nf4.unpacked(name, every) if name in packed else every[name] for name in kept}


def _is_export(folder: Path) -> bool:
    try:
        present = {item.name for item in folder.iterdir()}
        return not present or present <= {EXPORT_FILE, *json.loads((folder / EXPORT_FILE).read_bytes())["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        return False
