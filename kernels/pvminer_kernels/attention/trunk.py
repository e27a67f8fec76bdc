"""Dense attention to the trunk, by a library that is written for it.

Tensors are [tokens, heads, head size]. `places` holds each query's token, and a query sees the keys up to it. The
log-sum-exp is fp32 [heads, queries]. Backward takes the output and log-sum-exp of the whole attention, branches
included, and so returns this part's share of the gradients.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class TrunkKernel(NamedTuple):
    name: str
    forward: Callable[[Tensor, Tensor, Tensor, np.ndarray, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, np.ndarray, float], list[Tensor]]


def _flash_parts(places: np.ndarray, keys: int) -> list[tuple[slice, int, bool]]:
    """Runs of queries, how many keys each sees, and whether causally. flash-attn aligns that mask to the last key."""
    inside = int(places.searchsorted(keys))
    cuts = [0, *(np.flatnonzero(np.diff(places[:inside]) > 1) + 1).tolist(), inside] if inside else []
    parts = [(slice(start, stop), int(places[stop - 1]) + 1, True) for start, stop in pairwise(cuts)]
    return parts + [(slice(inside, None), keys, False)] * (inside < len(places))


def _flash_forward(
    query: Tensor, key: Tensor, value: Tensor, places: np.ndarray, scale: float
) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    parts = [
        _flash_attn_fwd(
            query[None, rows], key[None, :seen], value[None, :seen], softmax_scale=scale, causal=causal, return_lse=True
        )
        for rows, seen, causal in _flash_parts(places, len(key))
    ]
    return torch.cat([part[0][0] for part in parts]), torch.cat([part[1][0] for part in parts], dim=1)


def _flash_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum_exp: Tensor,
    places: np.ndarray, scale: float,
) -> list[Tensor]:  # fmt: skip
    from flash_attn.cute.interface import _flash_attn_bwd

    d_query, d_key, d_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
    for rows, seen, causal in _flash_parts(places, len(key)):
        d_queries, d_keys, d_values = _flash_attn_bwd(
            query[None, rows], key[None, :seen], value[None, :seen], output[None, rows], upstream[None, rows],
            log_sum_exp[None, :, rows].contiguous(), softmax_scale=scale, causal=causal,
        )[:3]  # fmt: skip
        d_query[rows] = d_queries[0]
        d_key[:seen] += d_keys[0]
        d_value[:seen] += d_values[0]
    return [d_query, d_key, d_value]


FLASH_ATTN = TrunkKernel("flash-attn", _flash_forward, _flash_backward)
