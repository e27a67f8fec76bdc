"""Attention for decoding: new tokens against stored keys and values, in levels that many tokens share."""

import torch
import triton
from torch import Tensor

from pvminer_kernels.backend import Backend, launching_on, uses_triton
from pvminer_kernels.paged import blocks, kernels
from pvminer_kernels.paged.layout import PagedLayout, Room, Segment
from pvminer_kernels.sizes import PAGE
from pvminer_kernels.tiles import tiles_for

__all__ = ["PagedLayout", "Room", "Segment", "paged_attention"]


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PagedLayout,
    scale: float | None = None,
    backend: Backend = "auto",
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """`query` is [tokens, heads, size]. `key` and `value` are [key heads, slots, size], and hold the new tokens too.

    With a `window`, a token sees only so many keys, its own included. `sinks` and `cap` are as in `tree_attention`.
    There is no gradient. The output of a token that no segment has is undefined.
    """
    (tokens, heads, size), key_heads = query.shape, len(key)
    if key.shape != value.shape or key.shape[2] != size or heads % key_heads or tokens != len(layout.positions):
        raise ValueError(f"query {list(query.shape)}, key {list(key.shape)} and the layout do not match")
    scale = size**-0.5 if scale is None else scale
    if not uses_triton(backend, query):
        return blocks.paged_attention(query, key, value, layout, scale, window, sinks, cap)
    query, key, value = map(Tensor.contiguous, (query, key, value))
    tiles = tiles_for("paged_attention", query)
    tables = layout.tables(query.device, heads // key_heads, tiles)
    output, log_sum_exp = torch.empty_like(query), query.new_empty(tokens, heads, dtype=torch.float32)
    (levels, count, _), width = tables.tiles.shape, max(16, triton.next_power_of_2(size))
    with launching_on(query):
        for level in range(levels):
            kernels.paged_attention[count, key_heads](
                query, key, value, output, log_sum_exp, scale, cap / scale if cap else None, sinks, *tables,
                key.shape[1], level, count, heads, key_heads, size, width, PAGE, window, **tiles.arguments,
            )  # fmt: skip
    return output
