"""A model for prediction: on one GPU if it fits, else layer by layer over all of them, else on the CPU."""

from typing import Any

import torch

from pvminer_fast.errors import UserError
from pvminer_fast.precision import choose_dtype
from pvminer_fast.source import ModelSource
from pvminer_fast.training.export import adapter_merger

_ONE_GPU_SHARE = 0.6  # of its free memory for weights; the rest is for keys and values


def load_merged(source: ModelSource, precision: str) -> Any:
    """The base model with its adapter merged in, as `export` would merge it."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, merge = choose_dtype(precision, device), adapter_merger(source)
    stored = sum(path.stat().st_size for path in source.fetch_weights())
    needed = stored * dtype.itemsize / (source.config.dtype or torch.bfloat16).itemsize
    spread = torch.cuda.device_count() > 1 and needed > _ONE_GPU_SHARE * torch.cuda.mem_get_info()[0]
    model = source.load(dtype, "balanced" if spread else {"": device})
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise UserError(f"model: {source.base_name} does not fit in these GPUs. Use more, or --endpoint.")
        weight.data = merge(name, weight.data).to(dtype)
    return model
