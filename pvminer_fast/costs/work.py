"""How much arithmetic a batch needs: no recomputation, masked tiles or padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add, mul
from typing import Self

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.models.shapes import ModelShape


@dataclass(frozen=True)
class Work:
    tokens: float = 0  # through the layers
    attended: float = 0  # (query, key) pairs that the mask allows
    rows: float = 0  # through the head
    unread: float = 0  # tokens that leave the last layer with their keys and values
    unread_attended: float = 0

    @classmethod
    def of_tree(cls, edges: Edges) -> Self:
        attended = edges.tree.positions[edges.nodes] + 1
        unread = np.delete(attended, edges.read)
        return cls(len(attended), int(attended.sum()), len(edges.targets), len(unread), int(unread.sum()))

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, vars(self).values(), vars(other).values()))

    def __truediv__(self, count: float) -> "Work":
        return Work(*(value / count for value in vars(self).values()))

    def _through(self, shape: ModelShape, size: Callable[[int, int], int]) -> float:
        """Tokens times the `size` of each projection that they go through, given its inputs and outputs."""
        sizes = [size(*projection) for projection in shape.projections]
        return self.tokens * shape.layers * sum(sizes) - self.unread * sum(sizes[len(shape.family.attention_in) :])

    def forward_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """Of the projections with their adapters, of attention, and of the head."""
        weights = self._through(shape, mul) + (lora_rank or 0) * self._through(shape, add)
        outside = max(0, self.attended - self.tokens * shape.window) if shape.window else 0  # roughly
        attended = self.attended * shape.layers - outside * shape.sliding_layers - self.unread_attended
        attention = 4 * max(0, attended) * shape.query_width
        return 2 * weights, attention, 2 * self.rows * shape.head_parameters

    def training_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """The same three, forward and backward. A frozen weight costs two products and a trainable one three."""
        projections, attention, head = self.forward_flops(shape, lora_rank)
        if lora_rank:
            return 2 * projections + 2 * lora_rank * self._through(shape, add), 3 * attention, 2 * head
        return 3 * projections, 3 * attention, 3 * head

    def flops(self, shape: ModelShape, lora_rank: int | None) -> float:
        return sum(self.training_flops(shape, lora_rank))


def pairwise_work(examples: Sequence[TokenizedExample]) -> Work:
    """Of a trainer that runs both sequences of every pair, and its head on the answers only."""
    total = Work()
    for example in examples:
        chosen, *rejected = (len(answer.ids) for answer in example.answers)
        for answer in [chosen] * max(1, len(rejected)) + rejected:
            length = example.prompt_length + answer
            total += Work(length, length * (length + 1) // 2, answer)
    return total
