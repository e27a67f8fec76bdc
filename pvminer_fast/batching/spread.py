"""How a step's examples are spread over ranks and micro-batches."""

from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from pvminer_fast.batching.sharing import Part, Sharing, level, shared_starts, slice_width
from pvminer_fast.batching.steps import Examples, tree_size
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.batching.tree import sort_sequences


@dataclass(frozen=True)
class Spread:
    """Every rank makes as many passes through the model as the others; some may have no example.

    Where several micro-batches share the instruction, it has the first pass to itself. That pass is held: its
    activations stay while the micro-batches run, and its backward comes last.
    """

    groups: list[list[Examples]]  # [pass][rank]
    loads: np.ndarray  # likewise, the tokens computed at most
    budget: int
    sharing: Sharing | None = None

    @property
    def held(self) -> bool:
        return self.sharing is not None and len(self.groups) > 1

    @property
    def shared(self) -> int:
        return self.sharing.size if self.sharing else 0

    @property
    def at_once(self) -> np.ndarray:
        """[pass][rank]: the most tokens whose activations are in memory."""
        if self.held:
            return np.broadcast_to(self.loads[0] + self.loads[1:].max(0), self.loads.shape)
        return self.loads

    def part(self, place: int, rank: int) -> Part | None:
        at_once = int(self.at_once[place, rank])
        return self.sharing.part(rank, place, len(self.groups), at_once) if self.sharing else None

    def of_rank(self, rank: int) -> list[tuple[Examples, Part | None]]:
        return [(groups[rank], self.part(place, rank)) for place, groups in enumerate(self.groups)]


class Spreader:
    """The ways to spread these examples. Each has as few micro-batches as keep to its budget, as even as can be."""

    def __init__(self, examples: Examples, ranks: int) -> None:
        self._examples, self._ranks = examples, ranks
        self._sizes = np.array([tree_size(example) for example in examples])
        self._prompts = [example.prompt for example in examples]
        order, with_previous = sort_sequences(self._prompts)
        common = np.zeros((len(examples), len(examples)), np.int32)
        for place, index in enumerate(order):
            common[index, order[place + 1 :]] = np.minimum.accumulate(with_previous[place + 1 :])
        self._common = common + common.T  # the length of the common start of two prompts
        self._lengths = np.maximum(self._common.max(1), [len(example.instruction) for example in examples])

    @cached_property
    def _starts(self) -> tuple[list[np.ndarray], int]:
        return shared_starts(self._prompts, self._lengths)

    @property
    def shared(self) -> int:
        """The tokens that sharing would compute once."""
        return self._starts[1]

    def apart(self, budget: int) -> Spread:
        """Each micro-batch computes its own prompts whole."""
        return Spread(*self._pack(self._sizes, self._common, budget), budget)

    def sharing(self, budget: int, team: int) -> Spread:
        """Each `team` of neighbouring ranks computes the shared tokens once. They count towards the budget."""
        (starts, size), sizes, nothing = self._starts, self._sizes - self._lengths, np.zeros_like(self._common)
        groups, loads = self._pack(sizes, nothing, budget - -(-size // team))
        if not size or (len(groups) == 1 and team == 1):
            return self.apart(budget)
        dealt = np.arange(self._ranks).reshape(team, -1).T.ravel()  # so that no team gets all the long examples
        groups, loads = [[row[at] for at in dealt] for row in groups], loads[:, dealt]
        width = slice_width(size, team, uneven=len(groups) == 1)
        if len(groups) > 1:
            groups, loads = [[[]] * self._ranks, *groups], np.pad(loads, [(1, 0), (0, 0)])
        slices = np.stack([level(own, size, width) for own in loads[0].reshape(-1, team)])
        loads[0] += slices.ravel()
        return Spread(groups, loads, budget, Sharing(starts, slices, width))

    def _pack(self, sizes: np.ndarray, common: np.ndarray, budget: int) -> tuple[list[list[Examples]], np.ndarray]:
        """An example over the budget runs alone."""
        ranks, budget, largest_first = self._ranks, max(1, budget), np.argsort(-sizes, kind="stable")
        least_work = np.minimum(sizes - common.max(1), budget).sum()
        for rounds in count(max(1, -(-int(least_work) // (budget * ranks)))):
            loads = np.zeros(rounds * ranks, np.int64)
            already_there = np.zeros((len(loads), len(sizes)), np.int64)
            members: list[list[TokenizedExample]] = [[] for _ in loads]
            for index in largest_first:
                grown = loads + sizes[index] - already_there[:, index]
                best = grown.argmin()
                if members[best] and grown[best] > budget:
                    break
                members[best].append(self._examples[int(index)])
                loads[best], already_there[best] = grown[best], np.maximum(already_there[best], common[index])
            else:
                filled = sum(map(bool, members))
                places = np.lexsort([[not own for own in members], -loads])[: filled + -filled % ranks]
                table = places.reshape(-1, ranks)
                return [[members[index] for index in row] for row in table.tolist()], loads[table]
        raise AssertionError("unreachable: with a micro-batch for each example, all fit")
