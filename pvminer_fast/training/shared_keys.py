"""The keys and values of a step's shared tokens: gathered from a team of ranks, and kept for later micro-batches."""

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_fast.models.graphs import Action


class SharedKeys:
    """For one step. `group` is None on a rank that works alone. `run` makes each call to the other ranks.

    Tensors have a row for each token. The first pass gathers each layer's. Later passes read them, and add
    up their gradients, which the first pass's backward then returns to the ranks that computed the tokens.
    """

    def __init__(self, group: Any, run: Callable[[Action], object] = call) -> None:
        self._group, self._run = group, run
        self._team = 1 if group is None else dist.get_world_size(group)
        self.whole: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        self._buffers: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def for_pass(self, first: bool) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        return partial(_Shared.apply, self, first)

    def _buffer(self, name: str, like: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """One rank's slice and the team's. Layers that are alike use the same two, as a CUDA graph keeps them."""
        if (kind := (name, like.shape[1:])) not in self._buffers:
            team = like.new_empty(self._team * width, *like.shape[1:])
            self._buffers[kind] = team if self._group is None else torch.zeros_like(team[:width]), team
        return self._buffers[kind]

    def gather(self, own: Tensor, sent: Tensor, order: Tensor) -> Tensor:
        mine, team = self._buffer("forward", own, len(sent))
        torch.index_select(own, 0, sent, out=mine)
        if self._group is not None:
            self._run(partial(dist.all_gather_into_tensor, team, mine, group=self._group))
        return team.index_select(0, order)

    def scatter(self, gradient: Tensor, sent: Tensor, order: Tensor) -> Tensor:
        """The team's sum, for each token that this rank sent. Padding has a gradient of 0."""
        mine, team = self._buffer("backward", gradient, len(sent))
        team.zero_().index_add_(0, order, gradient)
        if self._group is not None:
            self._run(partial(dist.reduce_scatter_tensor, mine, team, group=self._group))
        return mine


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, keys: SharedKeys, first: bool, layer: int, own: Tensor, sent: Tensor, order: Tensor
    ) -> Tensor:
        if layer not in keys.whole:  # so a recomputed layer sends nothing, and ranks may differ in which those are
            keys.whole[layer] = keys.gather(own, sent, order)
        context.settings = keys, first, layer, own.shape, sent, order
        return keys.whole[layer].detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (keys, first, layer, shape, sent, order), context.settings = context.settings, None
        total = (
            keys.gradients.pop(layer).add_(upstream)
            if layer in keys.gradients
            else upstream.to(torch.float32, copy=not first)
        )
        if not first:
            keys.gradients[layer] = total
            return (None,) * 6
        del keys.whole[layer]
        d_own = upstream.new_zeros(shape).index_add_(0, sent, keys.scatter(total, sent, order).to(upstream.dtype))
        return None, None, None, d_own, None, None
