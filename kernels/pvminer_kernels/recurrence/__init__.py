"""A short convolution and the gated delta rule over a forest: each token goes on from its parent, not its neighbour.

Within a chunk, the rule is a triangular system. From one chunk to the next it is an affine map of the state, so only
one product for each level of chunks has to wait for another. These are PyTorch operators on every device.
"""

from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_kernels.recurrence.layout import Cuts, RecurrenceLayout

__all__ = ["RecurrenceLayout", "gated_delta", "tree_convolution"]

_CPU_VALUES = 2**20  # a CPU takes so many at a time, and then reuses the memory of their temporaries
_FORGOTTEN = -25.0


def tree_convolution(
    inputs: Tensor, weight: Tensor, layout: RecurrenceLayout, tails: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Of [tokens, channels] with [channels, width], and the kept tokens' tails.

    A tail is the last [width - 1, channels] inputs of a sequence. `tails` has one for each given state, by default 0.
    """
    count = weight.shape[1] - 1
    stored = inputs.new_zeros(layout.states * count, len(weight)) if tails is None else tails.flatten(0, 1)
    rows, (earlier, kept) = torch.cat([inputs, stored]), layout.earlier(count)
    *older, newest = weight.T.to(
        torch.promote_types(weight.dtype, torch.float32), memory_format=torch.contiguous_format
    )
    output = inputs * newest
    for places, factor in zip(earlier, older, strict=True):
        output.addcmul_(rows.index_select(0, places), factor)
    return output.to(inputs.dtype), rows[kept]


def gated_delta(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    layout: RecurrenceLayout,
    states: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token fades its parent's state S, adds rate key (value - S' key)' to it, and puts out S' query.

    The first three are [tokens, heads, size], with as many or fewer heads for queries and keys. The next two are
    [tokens, heads]. `states` is [given, heads, key size, value size], by default 0.
    It returns the output and the kept states.
    """
    key_heads, group = key.shape[1], value.shape[1] // key.shape[1]
    step = max(1, _CPU_VALUES // value[:, :group].numel()) if value.is_cpu else key_heads
    pieces = [tensor.split(step, 1) for tensor in (query, key)]
    pieces += [tensor.split(step * group, 1) for tensor in (value, log_decay, rate)]
    given = repeat(None) if states is None else states.split(step * group, 1)
    outputs, kept = zip(*map(partial(_some_heads, layout), *pieces, given), strict=True)
    return (outputs[0], kept[0]) if len(outputs) == 1 else (torch.cat(outputs, 1), torch.cat(kept, 1))


def _fading(log_decay: Tensor) -> Tensor:
    """exp, but 0 for what is far below fp32's precision. Its products would be subnormal, which a CPU is slow at."""
    return torch.nn.functional.threshold(log_decay, _FORGOTTEN, -torch.inf).exp()


def _some_heads(
    layout: RecurrenceLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype, exact, heads = value.dtype, torch.promote_types(value.dtype, torch.float32), value.shape[1]

    def in_chunks(tensor: Tensor) -> Tensor:
        """[chunks, heads, places, size]"""
        chunks = tensor.index_select(0, layout.tokens.flatten()).unflatten(0, layout.tokens.shape).transpose(1, 2)
        return chunks.to(exact).repeat_interleave(heads // tensor.shape[1], dim=1)

    with torch.autocast(value.device.type, enabled=False):
        query, key, value, log_decay, rate = map(in_chunks, (query, key, value, log_decay[..., None], rate[..., None]))
        faded = log_decay.cumsum(2)  # since the chunk's start
        between, faded = _fading((faded - faded.mT).tril()).tril(), _fading(faded)
        system, sides = key @ key.mT * between * rate, torch.cat([value, key * faded], -1) * rate
        # What each token writes is `fresh` less `recalled` times the state that its chunk starts from.
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        fresh, recalled = solved.split([value.shape[3], key.shape[3]], -1)

        def up_to(cuts: Cuts) -> tuple[Tensor, Tensor]:
            """What is left at each cut of its chunk's first state, and of the keys that wrote to it."""
            left = between[cuts.chunks, :, cuts.places, :, None]
            return faded[cuts.chunks, :, cuts.places, None], (key.index_select(0, cuts.chunks) * left).mT

        size = layout.levels[0], heads, key.shape[3], value.shape[3]
        starts = value.new_zeros(size) if states is None else states.index_select(0, layout.roots).to(exact)
        if len(layout.levels) > 1:
            left, keys = up_to(layout.forks)
            added, removed = (keys @ solved.index_select(0, layout.forks.chunks)).split([size[3], size[2]], -1)
            maps = left * torch.eye(size[2], dtype=exact, device=left.device) - removed
            starts = _Scan.apply(maps, torch.cat([starts, added]), layout)
        written = fresh - recalled @ starts
        output = (query * faded) @ starts + (query @ key.mT * between) @ written
        left, keys = up_to(layout.kept)
        kept = (keys @ written[layout.kept.chunks]).addcmul_(starts.index_select(0, layout.kept.chunks), left)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, layout.outputs).to(dtype), kept


def _levels(layout: RecurrenceLayout) -> list[tuple[slice, slice]]:
    """Each level below the first: its chunks, and their places among the forks."""
    roots = layout.levels[0]
    return [
        (slice(start, stop), slice(start - roots, stop - roots)) for start, stop in pairwise(accumulate(layout.levels))
    ]


class _Scan(torch.autograd.Function):
    """Adds to each chunk's state its map of the state of the chunk above it, in place."""

    @staticmethod
    def forward(context: Any, maps: Tensor, states: Tensor, layout: RecurrenceLayout) -> Tensor:
        for own, forks in _levels(layout):
            above = states.index_select(0, layout.forks.chunks[forks])
            states[own].flatten(0, 1).baddbmm_(maps[forks].flatten(0, 1), above.flatten(0, 1))
        context.mark_dirty(states)
        context.save_for_backward(maps, states)
        context.layout = layout
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (maps, states), layout = context.saved_tensors, context.layout
        total, above = upstream.clone(), layout.forks.chunks
        for own, forks in reversed(_levels(layout)):
            total.index_add_(0, above[forks], maps[forks].mT @ total[own])
        return total[layout.levels[0] :] @ states.index_select(0, above).mT, total, None
