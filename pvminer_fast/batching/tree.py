"""Sequences merged into a prefix tree, so that what they have in common is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order. Node i attends to j exactly when `j <= i < subtree_end[j]`."""

    tokens: np.ndarray
    positions: np.ndarray  # each node's depth
    subtree_end: np.ndarray
    paths: list[np.ndarray]  # for each sequence, the node of each of its tokens


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def sort_sequences(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order that keeps common starts together, and how much each in that order shares with the one before."""
    keys = [sequence.astype(np.int32, copy=False).tobytes() for sequence in sequences]
    order = sorted(range(len(sequences)), key=keys.__getitem__)
    return order, [0, *(common_length(sequences[a], sequences[b]) for a, b in pairwise(order))]


def build_tree(sequences: Sequence[np.ndarray]) -> PrefixTree:
    order, shared = sort_sequences(sequences)
    size = sum(map(len, sequences)) - sum(shared)
    tokens, positions, subtree_end = np.empty((3, size), np.int64)
    path = np.empty(0, np.int64)
    paths, count = [path] * len(sequences), 0
    for index, kept, kept_by_next in zip(order, shared, [*shared[1:], 0], strict=True):
        sequence = sequences[index]
        start, count = count, count + len(sequence) - kept
        tokens[start:count], positions[start:count] = sequence[kept:], np.arange(kept, len(sequence))
        paths[index] = path = np.concatenate([path[:kept], np.arange(start, count)])
        subtree_end[path[kept_by_next:]] = count
    return PrefixTree(tokens, positions, subtree_end, paths)
