"""Causal attention over a prefix tree, without a tokens x tokens mask."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_kernels.attention import blocks, kernels
from pvminer_kernels.attention.layout import TreeLayout
from pvminer_kernels.attention.trunk import TrunkKernel
from pvminer_kernels.backend import Backend, launching_on, uses_triton
from pvminer_kernels.tiles import tiles_for

__all__ = ["TreeLayout", "tree_attention"]

TRUNK_MULTIPLE = 128  # every tile size divides it
SHORTEST_TRUNK = 1024  # below this, a second kernel costs more than it saves


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scale: float | None = None,
    backend: Backend = "auto",
    trunk_kernel: TrunkKernel | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """Tensors are [tokens, heads, head size]; keys and values may have fewer heads, and more tokens.

    A `cap` turns each scaled score s into cap tanh(s / cap). `sinks` holds one more score for each head, which has no
    value. With neither, and with the Triton back end, a `trunk_kernel` takes over the attention to a long trunk.
    """
    count, heads, size = query.shape
    if (
        key.shape != value.shape
        or key.shape[::2] != (layout.size, size)
        or heads % key.shape[1]
        or count != layout.count
    ):
        tree = f"a tree of {layout.size} tokens with {layout.count} queries"
        raise ValueError(f"query {list(query.shape)}, key {list(key.shape)} and {tree} do not match")
    scale = size**-0.5 if scale is None else scale
    if not uses_triton(backend, query):
        return blocks.tree_attention(query, key, value, layout, scale, sinks, cap)
    if padding := max(16, triton.next_power_of_2(size)) - size:
        query, key, value = (torch.nn.functional.pad(tensor, (0, padding)) for tensor in (query, key, value))
    trunk_kernel = trunk_kernel if layout.trunk >= SHORTEST_TRUNK and sinks is None and not cap else None
    options = layout, scale, trunk_kernel, None if sinks is None else sinks.float(), cap / scale if cap else None
    with launching_on(query):
        output = TreeAttention.apply(*map(Tensor.contiguous, (query, key, value)), *options)
    return output[..., :size] if padding else output


def _launch(name: str, query: Tensor, key: Tensor, layout: TreeLayout, first: int, *arguments: object) -> None:
    """Run a kernel over the tiles from token `first` on; those before it belong to the trunk kernel."""
    tiles = tiles_for(name, query)
    heads, size = query.shape[1:]
    if name == "attention_keys":
        grid = heads, triton.cdiv(layout.size - first, tiles.columns)
    else:
        grid = heads, triton.cdiv(layout.count, tiles.rows) - layout.queries_before(first) // tiles.rows
        arguments = *arguments, layout.visits(tiles, first)
    tree = layout.seen_from, layout.seen_to, layout.depths, layout.horizons, layout.count, layout.size, first
    getattr(kernels, name)[grid](query, key, *arguments, *tree, heads, key.shape[1], size, **tiles.arguments)


class TreeAttention(torch.autograd.Function):
    """The Triton kernels continue the online softmax, and the query gradient, from where the trunk kernel ends."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: TreeLayout,
        scale: float,
        trunk_kernel: TrunkKernel | None,
        sinks: Tensor | None,
        cap: float | None,
    ) -> Tensor:
        if trunk_kernel:
            first = layout.trunk // TRUNK_MULTIPLE * TRUNK_MULTIPLE
            from_trunk = trunk_kernel.forward(query, key[:first], value[:first], layout.queries, scale)
            output, log_sum_exp = map(Tensor.contiguous, from_trunk)
        else:
            first, output = 0, torch.empty_like(query)
            log_sum_exp = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch("attention", query, key, layout, first, value, output, log_sum_exp, scale, cap, sinks)
        context.save_for_backward(query, key, value, output, log_sum_exp, sinks)
        context.settings = layout, scale, cap, trunk_kernel, first
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp, sinks = context.saved_tensors
        layout, scale, cap, trunk_kernel, first = context.settings
        upstream = upstream.contiguous()
        d_key, d_value = torch.empty_like(key), torch.empty_like(value)
        if trunk_kernel:
            tensors = upstream, query, key[:first], value[:first], output, log_sum_exp
            d_query, d_key[:first], d_value[:first] = trunk_kernel.backward(*tensors, layout.queries, scale)
            d_query = d_query.contiguous()
        else:
            d_query = torch.empty_like(query)
        deltas = torch.empty_like(log_sum_exp)
        shared = value, upstream, log_sum_exp, deltas, scale, cap
        _launch("attention_queries", query, key, layout, first, *shared, output, d_query)
        # One program for each query head keeps the GPU full when there are few key heads.
        per_head = [query.new_empty(len(key) - first, *query.shape[1:]) for _ in range(2)]
        _launch("attention_keys", query, key, layout, first, *shared, *per_head)
        for parts, total in zip(per_head, (d_key, d_value), strict=True):
            torch.sum(parts.unflatten(1, (key.shape[1], -1)), dim=2, out=total[first:])
        trains_sinks = sinks is not None and context.needs_input_grad[6]
        d_sinks = -((sinks[:, None] - log_sum_exp).exp() * deltas).sum(1) if trains_sinks else None
        return d_query, d_key, d_value, None, None, None, d_sinks, None
