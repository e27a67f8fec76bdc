"""Candidates for tree attention: a key head's query heads together, larger tiles through TMA, one backward kernel."""

from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.cases.candidates import attention_kernels as kernels
from benchmarks.cases.candidates.layers import Ways
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels import TreeLayout, tree_attention
from pvminer_kernels.attention import TreeAttention
from pvminer_kernels.probe import Probe
from pvminer_kernels.tiles import Tiles

FORWARD_TILES = Tiles(128, 128, 8, 2), Tiles(128, 64, 8, 3), Tiles(64, 128, 4, 2)
BACKWARD_TILES = Tiles(64, 128, 8, 2), Tiles(32, 128, 8, 3)


class _GroupedLayout(TreeLayout):
    """Each token has `group` queries in a row, one for each head that shares a key head."""

    def __init__(self, subtree_end: Tensor, device: torch.device, group: int) -> None:
        size = len(subtree_end)
        super().__init__(subtree_end, device)
        self.count, self.queries = size * group, np.arange(size).repeat(group)
        for each in (self._from, self._to):
            each *= group
        self.seen_from, self.seen_to = (torch.from_numpy(each).to(device) for each in (self._from, self._to))


def _heads_together(layout: TreeLayout, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """The present kernels, with the heads as further queries. The time includes putting them in that order."""
    stacked = query.unflatten(1, (key.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    output = tree_attention(stacked, key, value, layout, backend="triton")
    return [output.unflatten(0, (len(query), -1)).transpose(1, 2).flatten(1, 2)]


def _described(tensor: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor.flatten(1), [rows, tensor.shape[2]])


def _tree(layout: TreeLayout, query: Tensor, key: Tensor) -> tuple[object, ...]:
    return layout.seen_from, layout.seen_to, layout.count, layout.size, query.shape[1], *key.shape[1:]


class _TmaForward(TreeAttention):
    @staticmethod
    def forward(  # type: ignore[override]
        context: Any, query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scale: float, tiles: Tiles
    ) -> Tensor:
        output, log_sum_exp = torch.empty_like(query), query.new_empty(query.shape[1::-1], dtype=torch.float32)
        tensors = _described(query, tiles.rows), _described(key, tiles.columns), _described(value, tiles.columns)
        kernels.tma_forward[query.shape[1], triton.cdiv(layout.count, tiles.rows)](
            *tensors, output, log_sum_exp, scale, layout.visits(tiles), *_tree(layout, query, key), **tiles.arguments
        )
        context.save_for_backward(query, key, value, output, log_sum_exp, None)
        context.settings = layout, scale, None, None, 0
        return output


class _OneBackward(TreeAttention):
    """The queries' gradient is added up with atomics, so a resumed job would no longer repeat its rounding."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        *rest, context.tiles = arguments
        return TreeAttention.forward(context, *rest, None, None, None)  # type: ignore[call-arg]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp, _ = context.saved_tensors
        (layout, scale, *_), tiles, heads = context.settings, context.tiles, query.shape[1]
        deltas, d_query = torch.empty_like(log_sum_exp), torch.empty_like(query, dtype=torch.float32)
        kernels.prepare_backward[heads, triton.cdiv(layout.count, 32)](
            upstream, output, deltas, d_query, layout.count, *query.shape[1:], 32
        )
        per_head = [query.new_empty(len(key), *query.shape[1:]) for _ in range(2)]
        tensors = *(_described(each, tiles.rows) for each in (query, upstream)), key, value, log_sum_exp, deltas
        kernels.one_backward[heads, triton.cdiv(layout.size, tiles.columns)](
            *tensors, scale, d_query, *per_head, *_tree(layout, query, key), **tiles.arguments
        )
        d_key, d_value = (parts.unflatten(1, (key.shape[1], -1)).sum(2) for parts in per_head)
        return d_query.to(query.dtype), d_key, d_value, None, None, None


def ways(probe: Probe, shape: ModelShape, subtree_end: Tensor) -> Ways:
    layout, scale = TreeLayout(subtree_end, probe.device), shape.head_size**-0.5

    def through(function: Any, tiles: Tiles, *tensors: Tensor) -> list[Tensor]:
        return [function.apply(*tensors, layout, scale, tiles)]

    found = {
        "present": lambda *tensors: [TreeAttention.apply(*tensors, layout, scale, None, None, None)],
        "heads together": partial(
            _heads_together, _GroupedLayout(subtree_end, probe.device, shape.heads // shape.kv_heads)
        ),
    }
    for name, function, sizes in (
        ("TMA forward", _TmaForward, FORWARD_TILES),
        ("one backward", _OneBackward, BACKWARD_TILES),
    ):
        found |= {f"{name}, {tiles.rows} x {tiles.columns}": partial(through, function, tiles) for tiles in sizes}
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    return [probe.normal(layout.size, count, shape.head_size) for count in heads], found
