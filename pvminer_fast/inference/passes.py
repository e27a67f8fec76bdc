"""Running a pass through a transformers decoder, over keys and values in fixed storage."""

from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from pvminer_fast.inference.schedule import Pass
from pvminer_fast.models.graphs import GraphPool
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.tree_forward import run_decoder
from pvminer_kernels import Backend
from pvminer_kernels.backend import send
from pvminer_kernels.paged import PagedLayout, Room, paged_attention
from pvminer_kernels.sizes import PAGE, padded_size


@dataclass
class _Size:
    """The inputs, graph and output of passes of one size."""

    inputs: Tensor
    layout: PagedLayout
    graph: Any = None
    hidden: Tensor | None = None


class Passes:
    """With `graphs`, the first pass of a size runs in the ordinary way, and later ones are replayed."""

    def __init__(self, decoder: Any, pages: int, rows: int, backend: Backend, graphs: GraphPool | None) -> None:
        self._decoder, self._backend, self._graphs = decoder, backend, graphs
        self._device = decoder.get_input_embeddings().weight.device
        shape = ModelShape.from_config(decoder.config.to_dict())
        weights = [next(layer.parameters()) for layer in decoder.layers]
        self._blocks = [  # one for each run of layers on a device
            decoder.norm.weight.new_empty(
                len(list(run)), 2, shape.kv_heads, pages, PAGE, shape.head_size, device=device
            )
            for device, run in groupby(weight.device for weight in weights)
        ]
        self._storage = [layer.flatten(2, 3) for block in self._blocks for layer in block]
        # A node has at most two segments, one for its own tokens and one for its descendants'.
        self._room = Room(2 * rows + 2, 2 * pages)
        self._sizes: dict[tuple[int, int], _Size] = {}

    def padded(self, rows: int) -> int:
        """A CPU prepares its bf16 products anew for each number of rows, so they come in few."""
        return padded_size(rows, 8, 16) if self._storage[0].is_cpu and self._storage[0].itemsize < 4 else rows

    def __call__(self, built: Pass) -> Tensor:
        """The last hidden state of each token. It may have more rows, and lasts only until the next call."""
        count = len(built.tokens)
        for block in self._blocks if built.copies else ():
            sources, targets = send(np.array(built.copies).T.copy(), block.device)
            block.index_copy_(3, targets, block.index_select(3, sources))
        arrays = np.zeros((3, padded_size(count, 16, 4) if self._graphs else self.padded(count)), np.int64)
        arrays[:, :count] = built.tokens, built.positions, built.slots
        inputs, key = send(arrays, self._device), (arrays.shape[1], len(built.levels))
        if self._graphs is None:
            return self._run(inputs, PagedLayout(built.levels, arrays[1]))
        if (size := self._sizes.get(key)) is None:
            size = self._sizes[key] = _Size(inputs, PagedLayout(built.levels, arrays[1], self._room))
            return self._run(size.inputs, size.layout)
        size.inputs.copy_(inputs)
        size.layout.overwrite(built.levels, arrays[1])
        if size.hidden is None:
            size.graph, size.hidden = self._graphs.record(partial(self._run, size.inputs, size.layout))
        size.graph.replay()
        return size.hidden

    def _run(self, inputs: Tensor, layout: PagedLayout) -> Tensor:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
            storage, slots = self._storage[layer], inputs[2].to(key.device, non_blocking=True)
            for stored, new in zip(storage, (key, value), strict=True):
                stored.index_copy_(1, slots, new.transpose(0, 1))
            return paged_attention(query, storage[0], storage[1], layout, scale, self._backend, window)

        return run_decoder(self._decoder, inputs[:2], attend)
