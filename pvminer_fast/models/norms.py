"""A decoder's RMS norms on faster kernels."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from pvminer_fast.models.families import Family
from pvminer_kernels.norm import rms_normalize


def install(decoder: Any, family: Family, fused: bool) -> None:
    """`fused` is PyTorch's GPU kernel, which takes less time than Liger's, on the device and on the host."""
    normalize = _plus_one if family.norm_adds_one else _normalize
    for module in decoder.modules():
        if isinstance(module, type(decoder.norm)):
            module.forward = partial(normalize, module, decoder.config.rms_norm_eps, fused)


def _normalize(norm: Any, epsilon: float, fused: bool, hidden: Tensor) -> Tensor:
    weight = getattr(norm, "weight", None)  # Gemma 4's norm of the values has none
    if fused:
        return nn.functional.rms_norm(hidden, hidden.shape[-1:], weight, epsilon)
    return rms_normalize(hidden, epsilon) if weight is None else weight * rms_normalize(hidden, epsilon)


def _plus_one(norm: Any, epsilon: float, fused: bool, hidden: Tensor) -> Tensor:
    """1 + weight is never formed, as bf16 would round a small weight away."""
    unit = nn.functional.rms_norm(hidden, hidden.shape[-1:], eps=epsilon) if fused else rms_normalize(hidden, epsilon)
    return unit.addcmul(unit, norm.weight)
