"""The decoder's forward and backward passes as CUDA graphs, for micro-batches that Python cannot launch fast enough.

A graph has fixed shapes, so trees are padded to one of a few sizes. The first tree of a size runs in the ordinary way,
the second is recorded, and later ones are copied into the recording's inputs and replayed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_fast.batching.tree import PrefixTree
from pvminer_kernels import TreeLayout
from pvminer_kernels.backend import send

Decoder = Callable[[Tensor, Tensor, TreeLayout], Tensor]  # of the adapter, tokens and positions, and the layout


def padded(tree: PrefixTree) -> tuple[np.ndarray, Tensor]:
    """Tokens and positions, and `subtree_end`, at one of 16 sizes an octave. Each padding token sees only itself."""
    size = len(tree.tokens)
    padding = -size % max(64, 2 ** (size.bit_length() - 5))
    subtree_end = np.concatenate([tree.subtree_end, np.arange(size, size + padding) + 1])
    return np.pad([tree.tokens, tree.positions], [(0, 0), (0, padding)]), torch.from_numpy(subtree_end)


class _Size:
    """The inputs, graphs and outputs of one size."""

    def __init__(self, inputs: Tensor, layout: TreeLayout) -> None:
        self.inputs, self.layout = inputs, layout
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.adapter = self.hidden = self.upstream = self.gradient = inputs.new_empty(0)


class DecoderGraphs:
    """The sizes share one pool of memory, so a micro-batch's backward must end before the next forward starts."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._sizes: dict[int, _Size] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._adapter: Tensor | None = None

    def __call__(self, adapter: Tensor, tree: PrefixTree) -> Tensor:
        arrays, subtree_end = padded(tree)
        inputs = send(arrays, adapter.device)
        size = self._sizes.get(len(subtree_end))
        if size is None:
            size = self._sizes[len(subtree_end)] = _Size(inputs, TreeLayout(subtree_end, adapter.device))
            return self._decoder(adapter, size.inputs, size.layout)
        size.inputs.copy_(inputs)
        size.layout.overwrite(subtree_end)
        if not size.graphs:
            self._record(size, adapter)
        return _Replay.apply(adapter, size)

    def _record(self, size: _Size, adapter: Tensor) -> None:
        self._adapter = size.adapter = torch.empty_like(adapter) if self._adapter is None else self._adapter
        leaf = size.adapter.detach().requires_grad_()
        with self._recording(size):
            hidden = self._decoder(leaf, size.inputs, size.layout)
        size.hidden, size.upstream = hidden.detach(), torch.empty_like(hidden)
        with self._recording(size):
            (size.gradient,) = torch.autograd.grad(hidden, leaf, size.upstream)

    @contextmanager
    def _recording(self, size: _Size) -> Iterator[None]:
        """Not `torch.cuda.graph`, which empties the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")  # NCCL's watchdog thread goes on
            try:
                yield
            finally:
                graph.capture_end()
        size.graphs.append(graph)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, adapter: Tensor, size: _Size) -> Tensor:
        context.size = size
        size.adapter.copy_(adapter)
        size.graphs[0].replay()
        return size.hidden.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        context.size.upstream.copy_(upstream)
        context.size.graphs[1].replay()
        return context.size.gradient.clone(), None
