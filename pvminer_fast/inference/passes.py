"""Running a pass through a transformers decoder, over keys and values in fixed storage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.inference.schedule import Pass, Run
from pvminer_fast.inference.storage import Storage
from pvminer_fast.models.delta_net import Rule
from pvminer_fast.models.graphs import GraphPool
from pvminer_fast.models.tree_forward import Attend, run_decoder
from pvminer_kernels import Backend, RecurrenceLayout
from pvminer_kernels.backend import send
from pvminer_kernels.paged import PagedLayout, Room, paged_attention
from pvminer_kernels.sizes import padded_size


@dataclass
class _Size:
    """The inputs, graph and output of passes of one size."""

    inputs: Tensor
    layout: PagedLayout
    graph: Any = None
    hidden: Tensor | None = None


class Passes:
    """With `graphs`, the first pass of a size runs in the ordinary way, and later ones are replayed."""

    def __init__(self, decoder: Any, storage: Storage, room: Room, backend: Backend, graphs: GraphPool | None) -> None:
        self._decoder, self._storage, self._room, self._backend, self._graphs = decoder, storage, room, backend, graphs
        embedding = decoder.get_input_embeddings().weight
        self._device, self._few_sizes = embedding.device, embedding.is_cpu and embedding.itemsize < 4
        self._sizes: dict[tuple[int, int], _Size] = {}

    def padded(self, rows: int) -> int:
        """A CPU prepares its bf16 products anew for each number of rows, so they come in few."""
        return padded_size(rows, 8, 16) if self._few_sizes else rows

    def __call__(self, built: Pass) -> Tensor:
        """The last hidden state of each token. It may have more rows, and lasts only until the next call."""
        count = len(built.tokens)
        self._storage.copy(built)
        arrays = np.zeros((3, padded_size(count, 16, 4) if self._graphs else self.padded(count)), np.int64)
        arrays[:, :count] = built.tokens, built.positions, built.slots
        inputs, key = send(arrays, self._device), (arrays.shape[1], len(built.levels))
        if self._graphs is None:
            return self._run(inputs, PagedLayout(built.levels, arrays[1]), built.runs)
        if (size := self._sizes.get(key)) is None:
            size = self._sizes[key] = _Size(inputs, PagedLayout(built.levels, arrays[1], self._room))
            return self._run(size.inputs, size.layout)
        size.inputs.copy_(inputs)
        size.layout.overwrite(built.levels, arrays[1])
        if size.hidden is None:
            size.graph, size.hidden = self._graphs.record(partial(self._run, size.inputs, size.layout))
        size.graph.replay()
        return size.hidden

    def _run(self, inputs: Tensor, layout: PagedLayout, runs: Sequence[Run] = ()) -> Tensor:
        chunks = cache(partial(_chunks, runs, inputs.shape[1]))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            keys, values = self._storage.layers[layer]
            slots = inputs[2].to(key.device, non_blocking=True)
            for stored, new in ((keys, key), (values, value)):
                stored.index_copy_(1, slots, new.transpose(0, 1))
            return paged_attention(query, keys, values, layout, backend=self._backend, **options)

        def recur(layer: int, values: Tensor, rule: Rule) -> Tensor:
            (in_chunks, places), storage = chunks(values.device), self._storage.layers[layer]
            output, kept = rule(values, in_chunks, storage)
            for stored, new in zip(storage, kept, strict=True):
                stored.index_copy_(0, places, new)
            return output

        return run_decoder(self._decoder, inputs[:2], Attend(attend, recur))


def _chunks(runs: Sequence[Run], tokens: int, device: torch.device) -> tuple[RecurrenceLayout, Tensor]:
    """With the places where its kept states go."""
    parents, lasts = np.arange(tokens) - 1, dict[int, int]()
    for first, drafted, before, after in runs:
        parents[first], lasts[after] = lasts.get(before, -1 - before), drafted - 1
    return RecurrenceLayout(parents, device, np.array([*lasts.values()])), send(np.array([*lasts]), device)
