"""How much arithmetic a batch needs: no recomputation, masked tiles or padding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress, starmap
from operator import add, mul
from typing import NamedTuple, Self

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.models.shapes import ModelShape


class _Sizes(NamedTuple):
    """Sums over the layers."""

    weights: tuple[float, float]  # that a token is multiplied by, and those of them that an unread one skips
    adapters: tuple[float, float]  # likewise, for each rank of LoRA
    queries: float
    sliding: float  # the queries' width in layers with a window
    last: float  # and in the last layer
    recurrence: float  # multiplications by a state


@cache
def _sizes(shape: ModelShape) -> _Sizes:
    family, stack = shape.family, shape.stack
    skipped = [
        sizes for name, sizes in stack[-1].projections.items() if name not in family.attention_in + family.recurrent_in
    ]

    def total(size: Callable[[int, int], int], more: int = 0) -> tuple[float, float]:
        return sum(starmap(size, shape.projections.values())) + more, sum(starmap(size, skipped))

    widths = [shape.heads * layer.attention.head_size if layer.attention else 0 for layer in stack]
    sliding = sum(compress(widths, (layer.attention and layer.attention.window for layer in stack)))
    states = sum(math.prod(layer.recurrence.stored[1]) for layer in stack if layer.recurrence)
    return _Sizes(
        total(mul, sum(layer.multiplied for layer in stack)), total(add), sum(widths), sliding, widths[-1], 3 * states
    )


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

    def _through(self, sizes: tuple[float, float]) -> float:
        """Of a size summed over all layers, and over what an unread token skips."""
        return self.tokens * sizes[0] - self.unread * sizes[1]

    def forward_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """Of the weights with their adapters, of attention and the recurrence, and of the head."""
        sizes = _sizes(shape)
        weights = self._through(sizes.weights) + (lora_rank or 0) * self._through(sizes.adapters)
        outside = max(0, self.attended - self.tokens * shape.window) if shape.window else 0  # roughly
        attended = self.attended * sizes.queries - outside * sizes.sliding - self.unread_attended * sizes.last
        mixing = 4 * max(0, attended) + 2 * self.tokens * sizes.recurrence
        return 2 * weights, mixing, 2 * self.rows * shape.head_parameters

    def training_flops(self, shape: ModelShape, lora_rank: int | None) -> tuple[float, float, float]:
        """The same three, forward and backward. A frozen weight costs two products and a trainable one three."""
        projections, attention, head = self.forward_flops(shape, lora_rank)
        if lora_rank:
            return 2 * projections + 2 * lora_rank * self._through(_sizes(shape).adapters), 3 * attention, 2 * head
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
