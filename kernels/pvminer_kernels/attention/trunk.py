"""Dense attention to the trunk, by a library that is written for it.

Tensors are [tokens, heads, head size], with more queries than keys; query i sees the keys up to i. The log-sum-exp is
fp32 [heads, queries]. Backward takes the output and log-sum-exp of the whole attention, branches included, and so
returns this part's share of the gradients.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class TrunkKernel(NamedTuple):
    name: str
    forward: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], list[Tensor]]


def _flash_parts(query: Tensor, key: Tensor) -> list[tuple[slice, bool]]:
    """flash-attn aligns a causal mask to the last query, so the trunk's own queries go in a square call."""
    parts = [(slice(0, len(key)), True), (slice(len(key), None), False)]
    return parts if len(query) > len(key) else parts[:1]


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    parts = [
        _flash_attn_fwd(query[None, rows], key[None], value[None], softmax_scale=scale, causal=causal, return_lse=True)
        for rows, causal in _flash_parts(query, key)
    ]
    return torch.cat([part[0][0] for part in parts]), torch.cat([part[1][0] for part in parts], dim=1)


def _flash_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor, scale: float
) -> list[Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    parts = [
        _flash_attn_bwd(
            query[None, rows], key[None], value[None], output[None, rows], upstream[None, rows],
            log_sum_exp[None, :, rows].contiguous(), softmax_scale=scale, causal=causal,
        )[:3]
        for rows, causal in _flash_parts(query, key)
    ]  # fmt: skip
    d_query, d_key, d_value = (
        torch.cat(pieces, dim=axis) for axis, pieces in zip((1, 0, 0), zip(*parts, strict=True), strict=True)
    )
    return [d_query[0], d_key.sum(0), d_value.sum(0)]


FLASH_ATTN = TrunkKernel("flash-attn", _flash_forward, _flash_backward)
