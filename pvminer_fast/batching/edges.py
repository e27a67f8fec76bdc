"""The answers of several examples as lists of edges in one prefix tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pvminer_fast.batching.tree import PrefixTree, build_tree


class Side(NamedTuple):
    """An answer after its prompt, and the places in the answer that are to be scored, in rising order."""

    prompt: np.ndarray
    answer: np.ndarray
    scored: np.ndarray


@dataclass(frozen=True)
class Edges:
    """An edge is a node and a token that follows it. Each distinct edge is one row of the head."""

    tree: PrefixTree
    parents: np.ndarray  # [rows]
    targets: np.ndarray  # [rows]
    rows: np.ndarray  # side s is `rows[offsets[s]:offsets[s + 1]]`
    offsets: np.ndarray


def join(arrays: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


def build_edges(sides: Sequence[Side]) -> Edges:
    """The last scored token of a side is only a target, so the tree stops before it.

    With no sides the tree has one token and no edge: a filler, for a rank that must keep step with the others.
    """
    inputs = [np.concatenate([prompt, answer[: scored.max(initial=0)]]) for prompt, answer, scored in sides]
    tree = build_tree(inputs or [np.zeros(1, np.int32)])
    parents = [path[len(side.prompt) - 1 + side.scored] for side, path in zip(sides, tree.paths, strict=False)]
    keys = join(parents, np.int64) << 32 | join([side.answer[side.scored] for side in sides], np.int64)
    distinct, rows = np.unique(keys, return_inverse=True)
    offsets = np.cumsum([0, *(len(side.scored) for side in sides)])
    return Edges(tree, distinct >> 32, distinct & 0xFFFFFFFF, rows, offsets)
