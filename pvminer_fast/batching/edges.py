"""The answers of several examples as lists of edges in one prefix tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pvminer_fast.batching.sharing import Part
from pvminer_fast.batching.tree import PrefixTree, build_tree

MOST_READ = 7 / 8  # of the tokens; picking out more would cost more than it saves


class Side(NamedTuple):
    """An answer after its prompt, and the places in the answer that are to be scored, in rising order."""

    prompt: np.ndarray
    answer: np.ndarray
    scored: np.ndarray


@dataclass(frozen=True)
class Edges:
    """An edge is a node and a token that follows it. Each distinct edge is one row of the head."""

    tree: PrefixTree
    nodes: np.ndarray  # those that are computed here: all, unless some are shared
    parents: np.ndarray  # [rows], as places in `nodes`
    targets: np.ndarray  # [rows]
    rows: np.ndarray  # side s is `rows[offsets[s]:offsets[s + 1]]`
    offsets: np.ndarray
    shared: np.ndarray  # the nodes whose keys and values come from `part`
    part: Part | None

    @property
    def holds(self) -> bool:
        """Whether its step has a held pass."""
        return self.part is not None and self.part.passes > 1

    @property
    def at_once(self) -> int:
        """The most tokens whose activations are in memory while it runs."""
        return self.part.at_once if self.part and self.holds else len(self.nodes)

    @cached_property
    def read(self) -> np.ndarray:
        """The places in `nodes` that go through the whole last layer. Of the others, only keys and values count."""
        read = np.unique(self.parents) if len(self.parents) else np.zeros(1, np.int64)
        return read if len(read) < MOST_READ * len(self.nodes) else np.arange(len(self.nodes))


def join(arrays: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


def build_edges(sides: Sequence[Side], part: Part | None = None) -> Edges:
    """The last scored token of a side is only a target, so the tree stops before it.

    With nothing else to compute, there is one token and no edge: a filler, for a rank that must keep step.
    """
    inputs = [np.concatenate([prompt, answer[: scored.max(initial=0)]]) for prompt, answer, scored in sides]
    tree = build_tree([*inputs, *(part.starts if part else [])] or [np.zeros(1, np.int32)])
    paths = zip(sides, tree.paths, strict=False)
    parents = join([path[len(side.prompt) - 1 + side.scored] for side, path in paths], np.int64)
    computed = np.ones(len(tree.tokens), bool)
    computed[join(tree.paths[len(sides) :] if part else [], np.int64)] = False
    shared = np.flatnonzero(~computed)
    if part:  # the head may read a shared token, as where two examples have one prompt
        computed[shared[part.own]] = computed[parents] = True
        computed[0] |= not computed.any()
    keys = (computed.cumsum() - 1)[parents] << 32 | join([side.answer[side.scored] for side in sides], np.int64)
    distinct, rows = np.unique(keys, return_inverse=True)
    offsets = np.cumsum([0, *(len(side.scored) for side in sides)])
    return Edges(tree, np.flatnonzero(computed), distinct >> 32, distinct & 0xFFFFFFFF, rows, offsets, shared, part)
