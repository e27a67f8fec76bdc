"""The decoder's forward and backward passes as CUDA graphs, for micro-batches that Python cannot launch fast enough.

A graph has fixed shapes, so trees are padded to one of a few sizes. The first tree of a size runs in the ordinary way,
the second is recorded, and later ones are copied into the recording's inputs and replayed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_fast.batching.tree import PrefixTree
from pvminer_fast.models.graphs import GraphPool, padded_size
from pvminer_fast.models.memory import USABLE_SHARE
from pvminer_fast.training.job_setup import Setup
from pvminer_kernels import TreeLayout
from pvminer_kernels.backend import send

HOST_BOUND = 8e11  # tokens x a layer's weights, below which a Hopper GPU ends a layer before Python has launched it
Decoder = Callable[[Tensor, Tensor, TreeLayout], Tensor]  # of the adapter, tokens and positions, and the layout


def padded(tree: PrefixTree) -> tuple[np.ndarray, Tensor]:
    """Tokens and positions, and `subtree_end`, at one of a few sizes. Each padding token sees only itself."""
    size = len(tree.tokens)
    padding = padded_size(size, 64, 16) - size
    subtree_end = np.concatenate([tree.subtree_end, np.arange(size, size + padding) + 1])
    return np.pad([tree.tokens, tree.positions], [(0, 0), (0, padding)]), torch.from_numpy(subtree_end)


class _Size:
    """The inputs, graphs and outputs of one size."""

    def __init__(self, inputs: Tensor, layout: TreeLayout) -> None:
        self.inputs, self.layout = inputs, layout
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.adapter = self.hidden = self.upstream = self.gradient = inputs.new_empty(0)


class DecoderGraphs:
    """The sizes share one pool of memory, so a micro-batch's backward must end before the next forward starts.

    The pool comes on top of what an ordinary pass takes. A size is recorded only while there is room for both, and
    the graphs are given up for good if a larger micro-batch, of training or validation, needs their memory.
    """

    def __init__(self, decoder: Decoder, setup: Setup) -> None:
        self._decoder, self._memory = decoder, setup.memory_model
        self._room = USABLE_SHARE * setup.free_memory - self._memory.peak(0)
        self._held = 0
        self._sizes: dict[int, _Size] = {}
        self._pool = GraphPool()
        self._adapter: Tensor | None = None

    def __call__(self, adapter: Tensor, tree: PrefixTree) -> Tensor | None:
        """The decoder's output, or None if this tree is better run in the ordinary way."""
        arrays, subtree_end = padded(tree)
        tokens = len(subtree_end)
        training = torch.is_grad_enabled()  # a pass without gradients keeps less than one that recomputes every layer
        needed = self._memory.activations(tokens, 0 if training else self._memory.shape.layers)
        if self._held and self._held + needed > self._room:
            self._sizes, self._held, self._room = {}, 0, 0
        if not training:
            return None
        size = self._sizes.get(tokens)
        host_bound = tokens * self._memory.shape.layer_parameters < HOST_BOUND
        if not (size and size.graphs) and not (host_bound and self._held + 2 * needed <= self._room):
            return None
        inputs = send(arrays, adapter.device)
        if size is None:
            size = self._sizes[tokens] = _Size(inputs, TreeLayout(subtree_end, adapter.device))
            return self._decoder(adapter, size.inputs, size.layout)
        size.inputs.copy_(inputs)
        size.layout.overwrite(subtree_end)
        if not size.graphs:
            if torch.cuda.mem_get_info()[0] < 1.5 * needed:
                torch.cuda.empty_cache()  # the allocator cannot do so while recording
            before = torch.cuda.memory_reserved()
            self._record(size, adapter)
            self._held += torch.cuda.memory_reserved() - before
        return _Replay.apply(adapter, size)

    def _record(self, size: _Size, adapter: Tensor) -> None:
        self._adapter = size.adapter = torch.empty_like(adapter) if self._adapter is None else self._adapter
        leaf = size.adapter.detach().requires_grad_()
        forward, hidden = self._pool.record(lambda: self._decoder(leaf, size.inputs, size.layout))
        size.hidden, size.upstream = hidden.detach(), torch.empty_like(hidden)
        backward, size.gradient = self._pool.record(lambda: torch.autograd.grad(hidden, leaf, size.upstream)[0])
        size.graphs = [forward, backward]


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
        size, context.size = context.size, None  # the loss outlives this call, and must not keep the pool alive
        size.upstream.copy_(upstream)
        size.graphs[1].replay()
        return size.gradient.clone(), None
