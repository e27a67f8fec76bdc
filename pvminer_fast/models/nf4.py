"""Frozen weights in 4 bits, on bitsandbytes. A weight is dequantised just before each product with it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pvminer_fast.models.families import Family
from pvminer_kernels.lora import Frozen

_STATE = ".quant_state.bitsandbytes__nf4"  # follows a stored weight's name, as do those of its other parts


def loading_settings(dtype: torch.dtype, family: Family) -> Any:
    """QLoRA's: blocks of 64 values, whose scales are quantised again."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[family.head, *family.unadapted],
    )


def prepare(model: Any, dtype: torch.dtype) -> None:
    for module in filter(_is_quantised, model.modules()):
        module.compute_dtype, module.compute_type_is_set = dtype, True
        module.support_avx512bf16_for_cpu = False  # or its forward would repack the weight in a form of its own


def _is_quantised(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "quant_state", None) is not None


def frozen_matrix(linear: Any) -> Frozen:
    return partial(_dequantised, linear) if _is_quantised(linear) else linear.weight


def _dequantised(linear: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(linear.weight.data, linear.weight.quant_state).to(linear.compute_dtype)


def rounded(weight: Tensor) -> Tensor:
    """A 16-bit weight as `loading_settings` leaves it, in fp32."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    wide = weight.to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    return dequantize_4bit(*quantize_4bit(wide, compress_statistics=True, quant_type="nf4")).cpu()


def stored_weights(names: Iterable[str]) -> set[str]:
    """The quantised ones among a checkpoint's tensors."""
    return {name.removesuffix(_STATE) for name in names if name.endswith(_STATE)}


def unpacked(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """A stored weight, in the type that it had. `tensors` must hold all its parts."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    parts = {key: value for key, value in tensors.items() if key.startswith(f"{name}.")}
    return dequantize_4bit(tensors[name], QuantState.from_dict(parts, torch.device("cpu")))
