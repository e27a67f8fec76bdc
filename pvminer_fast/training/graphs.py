"""The decoder's forward and backward passes as CUDA graphs, for micro-batches that Python cannot launch fast enough.

A graph has fixed shapes, so trees are padded to one of a few sizes. The first tree of a size runs in the ordinary way,
the second is recorded, and later ones are copied into the recording's inputs and replayed. Where ranks share the
instruction, the recording is in pieces, with their exchange of keys and values between them.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.hidden import TreeArrays, TreePass
from pvminer_fast.costs.speed import host_bound
from pvminer_fast.models.graphs import GraphPool, Recording, probe_pauses
from pvminer_fast.models.kernel_choice import run_check
from pvminer_fast.models.memory import USABLE_SHARE, Batch
from pvminer_fast.training import ranks
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.shared_keys import SharedKeys

log = logging.getLogger(__name__)
Decoder = Callable[[Tensor, TreePass, SharedKeys | None], Tensor]  # the first is the adapter


class _Size:
    """The inputs, graphs and outputs of one size."""

    def __init__(self, tree: TreePass, team: int) -> None:
        self.tree, self.team = tree, team
        self.graphs: list[Recording] = []
        self.adapter = self.hidden = self.upstream = self.gradient = torch.empty(0)


class DecoderGraphs:
    """The sizes share one pool of memory, so a micro-batch's backward must end before the next forward starts.
    A step with a held pass therefore runs in the ordinary way.

    The pool comes on top of what an ordinary pass takes. A size is recorded only while there is room for both, and
    the graphs are given up for good if a larger micro-batch, of training or validation, needs their memory.
    """

    def __init__(self, decoder: Decoder, setup: Setup) -> None:
        self._decoder, self._memory = decoder, setup.memory_model
        self._room = USABLE_SHARE * setup.free_memory - self._memory.peak(Batch.worst(0))
        self._held = 0
        self._sizes: dict[tuple[int, ...], _Size] = {}
        self._pool = GraphPool()
        self._adapter: Tensor | None = None

    def __call__(self, adapter: Tensor, edges: Edges) -> Tensor | None:
        """The decoder's output, or None if this tree is better run in the ordinary way."""
        arrays, part, shape = TreeArrays.of(edges).padded(), edges.part, self._memory.shape
        tokens, team, held = len(arrays.tokens), part.team if part else 0, edges.holds
        training = torch.is_grad_enabled()  # a pass without gradients keeps less than one that recomputes every layer
        needed = self._memory.activations(Batch.worst(max(tokens, edges.at_once)), 0 if training else shape.layers)
        needed += self._memory.shared_keys(len(edges.shared), held)
        if self._held and self._held + needed > self._room:
            self._sizes, self._held, self._room = {}, 0, 0
        if not training or held or (part and not self._can_pause):
            return None
        size = self._sizes.get(key := (team, *arrays.sizes))
        if not (size and size.graphs) and not (host_bound(shape, tokens) and self._held + 2 * needed <= self._room):
            return None
        if size is None:
            size = self._sizes[key] = _Size(TreePass(arrays, adapter.device, reused=True), team)
            return self._decode(adapter, size)
        size.tree.overwrite(arrays)
        if not size.graphs:
            if torch.cuda.mem_get_info()[0] < 1.5 * needed:
                torch.cuda.empty_cache()  # the allocator cannot do so while recording
            before = torch.cuda.memory_reserved()
            self._record(size, adapter)
            self._held += torch.cuda.memory_reserved() - before
        return _Replay.apply(adapter, size)

    def _decode(self, adapter: Tensor, size: _Size) -> Tensor:
        keys = SharedKeys(ranks.team(size.team), self._pool.outside) if size.team else None
        return self._decoder(adapter, size.tree, keys)

    @cached_property
    def _can_pause(self) -> bool:
        passed, seen = run_check(probe_pauses)
        if not passed:
            log.warning("Steps that share the instruction between GPUs will not run from CUDA graphs: %s", seen)
        return passed

    def _record(self, size: _Size, adapter: Tensor) -> None:
        self._adapter = size.adapter = torch.empty_like(adapter) if self._adapter is None else self._adapter
        leaf = size.adapter.detach().requires_grad_()
        forward, hidden = self._pool.record(lambda: self._decode(leaf, size))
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
