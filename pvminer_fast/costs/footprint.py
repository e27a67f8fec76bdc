"""What the memory model needs to know of a pass."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.models.memory import Batch, MemoryModel
from pvminer_kernels.sizes import query_runs


class Footprint(NamedTuple):
    running: Batch
    waiting: Batch | None = None  # the held pass, unless that is the one running
    shared: int = 0
    held: bool = False

    @classmethod
    def of(cls, passes: Sequence[Edges]) -> list[Self]:
        """For each of one rank's passes in a step."""
        batches, first = list(map(_batch, passes)), passes[0]
        waiting = [None, *[batches[0] if first.holds else None] * (len(passes) - 1)]
        return [cls(*each, len(first.shared), first.holds) for each in zip(batches, waiting, strict=True)]

    def peak(self, model: MemoryModel, recomputed: int) -> float:
        beside = model.shared_keys(self.shared, self.held) + (
            model.kept(self.waiting, recomputed) if self.waiting else 0
        )
        return model.peak(self.running, recomputed, beside)


def largest(arranger: Arranger, steps: Iterable[Sequence[Edges]]) -> tuple[Footprint, int]:
    """The pass with the highest peak in these steps of one rank, and the layers that it recomputes."""
    found = [
        (footprint, arranger.recomputed_layers(edges.at_once, len(edges.shared), edges.holds))
        for passes in steps
        for footprint, edges in zip(Footprint.of(passes), passes, strict=True)
    ]
    return max(found, key=lambda each: each[0].peak(arranger.model, each[1]))


def _batch(edges: Edges) -> Batch:
    nodes, read = edges.nodes, edges.nodes[edges.read]
    unread = len(nodes) - len(read)
    return Batch(len(nodes), len(edges.targets), unread, _copies(edges, nodes), _copies(edges, read) if unread else 0)


def _copies(edges: Edges, queries: np.ndarray) -> float:
    """For each query. In PyTorch's attention, each run after the first sequence copies the keys that it sees."""
    depths, places = edges.tree.positions[queries], np.arange(len(queries))
    runs = query_runs(queries, int(((queries == places) & (depths == places)).sum()))
    return sum(int(depths[start]) + stop - start for start, stop in runs) / len(queries)
