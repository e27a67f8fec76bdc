"""A forest of tokens, cut into the chunks that the recurrence works on. It is built once and serves every layer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvminer_kernels.backend import send
from pvminer_kernels.sizes import CHUNK_SIZES

_STATE_COST, _LEVEL_COST = 12, 24  # of a chunk's state and of a step of the scan, as so many tokens


class Cuts(NamedTuple):
    """Tokens after which a state is needed."""

    chunks: Tensor
    places: Tensor  # within them


def tree_parents(subtree_end: np.ndarray) -> np.ndarray:
    """Of a forest laid out depth first. A root has -1."""
    tokens = np.arange(len(subtree_end))
    parents = tokens - 1
    for start in np.flatnonzero(subtree_end[:-1] == tokens[1:]) + 1:
        parents[start] = np.flatnonzero(subtree_end[:start] > start).max(initial=-1)
    return parents


class RecurrenceLayout:
    """`parents` has the earlier token that each token follows, or -1 - s where it goes on from the given state s.

    The states after the tokens in `kept` are returned. A chunk is a run of tokens of which each follows the one before.
    Chunks are ordered by how many lie above them, so that those of one level can be computed together.
    """

    def __init__(self, parents: np.ndarray, device: torch.device | str = "cpu", kept: np.ndarray | None = None) -> None:
        self._parents, self._kept = parents, np.empty(0, np.int64) if kept is None else kept
        self._device, tokens = torch.device(device), np.arange(len(parents))
        if not (parents < tokens).all():
            raise ValueError("parents[j] must lie before j")
        starts = (parents < 0) | (parents != tokens - 1)
        along = tokens - np.maximum.accumulate(tokens * starts)
        size = min(CHUNK_SIZES, key=lambda size: _cost(along, size))
        places = along % size
        firsts, owners = np.flatnonzero(places == 0), (places == 0).cumsum() - 1
        depths = np.zeros(len(firsts), np.int64)
        for chunk, parent in enumerate(parents[firsts].tolist()):
            depths[chunk] = 0 if parent < 0 else depths[owners[parent]] + 1
        order = np.argsort(depths, kind="stable")
        chunks, lasts = np.argsort(order)[owners], np.r_[firsts[1:], len(parents)] - 1
        self.levels: list[int] = np.bincount(depths).tolist()
        roots, forks = np.split(parents[firsts[order]], self.levels[:1])
        # A short chunk repeats its last token, whose results nothing reads.
        self.tokens = self._send(np.minimum(firsts[order, None] + np.arange(size), lasts[order, None]))
        self.outputs, self.roots = self._send(chunks * size + places), self._send(-1 - roots)
        self.forks, self.kept = (Cuts(self._send(chunks[at]), self._send(places[at])) for at in (forks, self._kept))
        self._earlier: dict[int, tuple[Tensor, Tensor]] = {}

    def _send(self, values: np.ndarray) -> Tensor:
        return send(values, self._device)

    def earlier(self, count: int) -> tuple[Tensor, Tensor]:
        """The `count` inputs before each token [count, tokens], and the last of each kept one [kept, count].

        They are rows of the tokens' inputs followed by each state's `count` stored inputs, the oldest first.
        """
        if count not in self._earlier:
            size, states = len(self._parents), -self._parents.min()
            own = np.where(self._parents < 0, size - self._parents * count - 1, self._parents)
            back, rows = np.r_[own, size - 1 + np.arange(states * count)], [np.arange(size)]
            for _ in range(count):
                rows.insert(0, back[rows[0]])
            table = np.stack(rows)
            self._earlier[count] = self._send(table[:-1]), self._send(table[1:, self._kept].T.copy())
        return self._earlier[count]

    @property
    def states(self) -> int:
        """How many given states it reads."""
        return int(-self._parents.min())


def _cost(along: np.ndarray, size: int) -> int:
    return int((along % size == 0).sum() * (size + _STATE_COST) + along.max() // size * _LEVEL_COST)
