"""Computing the starts that a step's prompts have in common once, in slices over a team of ranks.

Those starts form a small tree of their own, which is mostly the instruction. Every micro-batch attends to its keys
and values. Only the first on each rank computes any of its tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pvminer_fast.batching.tree import sort_sequences
from pvminer_kernels.sizes import padded_size

UNEVEN = 1.5  # a rank with little work of its own takes up to this many times an even slice


class Part(NamedTuple):
    """What one micro-batch has to do with the shared tokens, which are numbered depth first."""

    starts: Sequence[np.ndarray]
    own: np.ndarray  # those that it computes for the team
    order: np.ndarray  # where each of them lies among the team's slices, laid end to end
    width: int  # the length that each slice is padded to
    team: int
    place: int  # among the rank's passes in this step
    passes: int
    at_once: int  # the most tokens whose activations the rank holds in this step


def padded_shared(size: int) -> int:
    """One of a few sizes, so that a CUDA graph serves steps whose messages start more or less alike."""
    return padded_size(size, 8, 16)


def slice_width(size: int, team: int, uneven: bool) -> int:
    return math.ceil(padded_shared(size) * min(1, (UNEVEN if uneven else 1) / team))


@dataclass(frozen=True)
class Sharing:
    """`slices` is [teams, ranks of a team]: how many shared tokens each rank computes."""

    starts: Sequence[np.ndarray]
    slices: np.ndarray
    width: int

    @cached_property
    def size(self) -> int:
        return int(self.slices[0].sum())

    @property
    def team(self) -> int:
        return self.slices.shape[1]

    def part(self, rank: int, place: int, passes: int, at_once: int) -> Part:
        """A rank takes as many early tokens as late ones, which evens out the work of causal attention."""
        total = np.cumsum([0, *self.slices[rank // self.team]])
        early, late = total // 2, self.size - (total - total // 2)
        owns = [np.r_[early[at] : early[at + 1], late[at + 1] : late[at]] for at in range(self.team)]
        order = np.empty(self.size, np.int64)
        for at, own in enumerate(owns):
            order[own] = at * self.width + np.arange(len(own))
        own = owns[rank % self.team][: 0 if place else None]
        return Part(self.starts, own, order, self.width, self.team, place, passes, at_once)


def shared_starts(prompts: Sequence[np.ndarray], lengths: np.ndarray) -> tuple[list[np.ndarray], int]:
    """The distinct starts of these lengths, and the tokens in their tree."""
    starts = list(
        {prompt[:length].tobytes(): prompt[:length] for prompt, length in zip(prompts, lengths, strict=True)}.values()
    )
    return starts, sum(map(len, starts)) - sum(sort_sequences(starts)[1])


def level(loads: np.ndarray, size: int, width: int) -> np.ndarray:
    """Slices of `size` tokens in all and `width` at most, that bring a team's loads as near together as can be."""
    heights = loads[:, None] + np.arange(width)
    return np.bincount(np.argsort(heights, axis=None, kind="stable")[:size] // width, minlength=len(loads))
