"""A base model's weights with its adapter added in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pvminer_fast.config import LoraConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.adapter import AdapterLayout
from pvminer_fast.models.peft_files import PREFIX
from pvminer_fast.models.precision import choose_dtype
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.weights import load_base

_ONE_GPU_SHARE = 0.6  # of its free memory for weights; the rest is for keys and values


def adapter_merger(source: ModelSource) -> Callable[[str, Tensor], Tensor]:
    """A function from a base weight's name and value to its value with the adapter, in fp32 where that changes it."""
    if source.adapter is None:
        return lambda name, weight: weight
    shape = ModelShape.from_config(source.config.to_dict())
    layout = AdapterLayout.resolve(shape, LoraConfig(), source.adapter_config)
    assert layout is not None
    tensors = layout.named(layout.load(source.adapter))

    def merge(name: str, weight: Tensor) -> Tensor:
        keys = [f"{PREFIX}{name.removesuffix('.weight')}.lora_{side}.weight" for side in "BA"]
        if keys[0] not in tensors:
            return weight
        return torch.addmm(weight.float(), *(tensors[key].to(weight.device) for key in keys), alpha=layout.scale)

    return merge


def load_merged(source: ModelSource, precision: str) -> Any:
    """For prediction: on one GPU if it fits, else layer by layer over all of them, else on the CPU."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, merge = choose_dtype(precision, device), adapter_merger(source)
    stored = sum(path.stat().st_size for path in source.fetch_weights())
    needed = stored * dtype.itemsize / (source.config.dtype or torch.bfloat16).itemsize
    spread = torch.cuda.device_count() > 1 and needed > _ONE_GPU_SHARE * torch.cuda.mem_get_info()[0]
    model = load_base(source, dtype, "balanced" if spread else {"": device})
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise UserError(f"model: {source.base_name} does not fit in these GPUs. Use more, or --endpoint.")
        weight.data = merge(name, weight.data).to(dtype)
    return model
