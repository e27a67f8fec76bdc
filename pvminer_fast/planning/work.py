"""How much arithmetic a batch needs: no recomputation, masked tiles or padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.models.shapes import ModelShape


@dataclass(frozen=True)
class Work:
    tokens: float = 0  # through the layers
    attended: float = 0  # (query, key) pairs that the mask allows
    rows: float = 0  # through the head

    @classmethod
    def of_tree(cls, edges: Edges) -> Self:
        tokens = len(edges.tree.tokens)
        return cls(tokens, int(edges.tree.positions.sum()) + tokens, len(edges.targets))

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.attended + other.attended, self.rows + other.rows)

    def __truediv__(self, count: float) -> "Work":
        return Work(self.tokens / count, self.attended / count, self.rows / count)

    def forward_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """Of the projections with their adapters, of attention, and of the head."""
        weights = shape.layers * shape.projection_parameters + shape.lora_parameters(lora_rank or 0)
        attention = 4 * self.attended * shape.layers * shape.query_width
        return 2 * self.tokens * weights, attention, 2 * self.rows * shape.head_parameters

    def training_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """The same three, forward and backward. A frozen weight costs two products and a trainable one three."""
        projections, attention, head = self.forward_flops(shape, lora_rank)
        if lora_rank:
            return 2 * projections + 2 * self.tokens * shape.lora_parameters(lora_rank), 3 * attention, 2 * head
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
