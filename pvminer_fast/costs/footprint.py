"""What the memory model needs to know of a pass."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.models.memory import KEY_COPIES, MemoryModel
from pvminer_kernels.sizes import ATTENTION_RUN


class Footprint(NamedTuple):
    """The counts include those of a held pass."""

    tokens: float
    rows: float
    unread: float = 0
    copies: float = KEY_COPIES  # of keys and values, that PyTorch's attention makes for each token
    shared: int = 0
    held: bool = False

    @classmethod
    def of(cls, passes: Sequence[Edges]) -> list[Self]:
        """For each micro-batch among one rank's passes in a step."""
        held = passes[:1] if passes[0].holds else []
        found = []
        for edges in passes[len(held) :]:
            tokens, read, copied = np.sum([_counts(each) for each in (*held, edges)], 0).tolist()
            found.append(cls(tokens, len(edges.targets), tokens - read, copied / tokens, len(edges.shared), bool(held)))
        return found

    def peak(self, model: MemoryModel, recomputed: int) -> float:
        beside = model.shared_keys(self.shared, self.held)
        return model.peak(self.tokens, recomputed, beside, rows=self.rows, copies=self.copies, unread=self.unread)


def _counts(edges: Edges) -> tuple[int, int, float]:
    """Each run of queries after the unbranched start copies its ancestors' keys, and its own."""
    nodes, tree = edges.nodes, edges.tree
    leading = (nodes == np.arange(len(nodes))) & (tree.subtree_end[nodes] == len(tree.tokens))
    return len(nodes), len(edges.read), float((1 + tree.positions[nodes[~leading]] / ATTENTION_RUN).sum())
