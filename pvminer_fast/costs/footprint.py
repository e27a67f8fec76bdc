"""What the memory model needs to know of a pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.tree import PrefixTree
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.models.memory import Batch, MemoryModel
from pvminer_kernels.sizes import query_runs, unmasked_keys


class Footprint(NamedTuple):
    running: Batch
    waiting: Batch | None = None  # the held pass, unless that is the one running
    shared: int = 0
    held: bool = False

    @classmethod
    def of(cls, passes: Sequence[Edges], on_cpu: bool) -> list[Self]:
        """For each of one rank's passes in a step."""
        batches, first = [_batch(edges, on_cpu) for edges in passes], passes[0]
        waiting = [None, *[batches[0] if first.holds else None] * (len(passes) - 1)]
        return [cls(*each, len(first.shared), first.holds) for each in zip(batches, waiting, strict=True)]

    def peak(self, model: MemoryModel, recomputed: int) -> float:
        beside = model.shared_keys(self.shared, self.held, recomputed, passes=2 if self.waiting else 1)
        beside += model.kept(self.waiting, recomputed) if self.waiting else 0
        return model.peak(self.running, recomputed, beside)


def largest(arranger: Arranger, steps: Iterable[Sequence[Edges]]) -> tuple[Footprint, int]:
    """The pass with the highest peak in these steps of one rank, and the layers that it recomputes."""
    found = [
        (footprint, arranger.recomputed_in(edges))
        for passes in steps
        for footprint, edges in zip(Footprint.of(passes, on_cpu=arranger.gpu is None), passes, strict=True)
    ]
    return max(found, key=lambda each: each[0].peak(arranger.model, each[1]))


def _batch(edges: Edges, on_cpu: bool) -> Batch:
    nodes, read = edges.nodes, edges.nodes[edges.read]
    unread, copies = len(nodes) - len(read), partial(_copies, edges.tree, on_cpu)
    return Batch(len(nodes), len(edges.targets), unread, copies(nodes), copies(read) if unread else 0)


def _copies(tree: PrefixTree, on_cpu: bool, queries: np.ndarray) -> float:
    """For each query. In PyTorch's attention, each run after the first sequence copies the keys that need a mask."""
    depths, places, copied = tree.positions[queries], np.arange(len(queries)), 0
    for start, stop in query_runs(queries, int(((queries == places) & (depths == places)).sum())):
        unmasked = unmasked_keys(tree.subtree_end, *queries[[start, stop - 1]]) if on_cpu else 0
        copied += int(depths[start]) - unmasked + stop - start
    return copied / len(queries)
