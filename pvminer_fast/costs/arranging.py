"""The `auto` of micro-batches, recomputation and sharing the instruction: each step runs as the model says is fastest.

The choice rests on data sheets and never on a timing, so that all ranks make the same one, and so does a resumed job.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.spread import Spread, Spreader
from pvminer_fast.batching.steps import Examples
from pvminer_fast.config import TrainingConfig
from pvminer_fast.costs.hardware import INTERCONNECTS, OTHER_GPU, Cluster, Gpu
from pvminer_fast.costs.speed import Load, Speed
from pvminer_fast.costs.traffic import Exchange
from pvminer_fast.costs.work import Work
from pvminer_fast.models.memory import USABLE_SHARE, Batch, MemoryModel

LEAST_GAIN = 1.02  # sharing must beat the plain layout by this much
_INTERCONNECT = INTERCONNECTS["ethernet-100"]  # a job cannot see it, so the choice must suit a slow one
_ARITHMETIC_ALONE = Speed(memory=0, traffic=0, host=0, fixed=0)  # what counts on a CPU


@dataclass(frozen=True)
class Arranger:
    training: TrainingConfig
    model: MemoryModel
    memory: float  # free on a device before anything is loaded
    gpu: Gpu | None = None
    per_node: int = 1

    def __call__(self, examples: Examples) -> Spread:
        return min(self._candidates(Spreader(examples, self.model.ranks)), key=self._cost)

    def recomputed_layers(self, tokens: int, shared: int = 0, held: bool = False) -> int:
        """With the activations of so many tokens in memory, beside the keys of the shared ones."""
        return self.model.recomputed_layers(self._free(shared, held), tokens, self.training.recompute)

    def recomputed_in(self, edges: Edges) -> int:
        return self.recomputed_layers(edges.at_once, len(edges.shared), edges.holds)

    def _free(self, shared: int, held: bool) -> float:
        return self.memory - self.model.shared_keys(shared, held) / USABLE_SHARE

    def _budgets(self, memory: float) -> list[int]:
        """The tokens that fit without recomputation, and with it."""
        if self.training.tokens_per_micro_batch != "auto":
            return [self.training.tokens_per_micro_batch]
        choices = [False, True] if self.training.recompute == "auto" else [self.training.recompute]
        return [max(1, self.model.capacity(memory, again * self.model.shape.layers)) for again in choices]

    def _candidates(self, spreader: Spreader) -> Iterator[Spread]:
        """A team is a node or all ranks. Where one micro-batch a rank is enough, a larger budget changes nothing."""
        setting, ranks = self.training.share_instruction, self.model.ranks
        for team in {"auto": sorted({0, self.per_node, ranks}), True: [ranks], False: [0]}[setting]:
            for budget in self._budgets(self._free(spreader.shared, held=True) if team else self.memory):
                yield (spread := spreader.sharing(budget, team) if team else spreader.apart(budget))
                if len(spread.groups) == 1 and spread.loads.max() <= budget:
                    if ranks == 1:
                        return
                    break

    def _cost(self, spread: Spread) -> tuple[float, float]:
        """How far it is over the memory, and then its time. Attention and the head are the same in all."""
        tokens, at_once = spread.loads.max(1), spread.at_once.max(1).tolist()
        recomputed = [self.recomputed_layers(each, spread.shared, spread.held) for each in at_once]
        beside = self.model.shared_keys(spread.shared, spread.held)
        peak = max(map(partial(self.model.peak, beside=beside), map(Batch.worst, at_once), recomputed))
        total = max(1, tokens.sum())
        load = Load(self.model, Work(total), len(tokens), tokens @ recomputed / total, Exchange.of(spread), self.graphs)
        seconds = (Speed() if self.gpu else _ARITHMETIC_ALONE).step(load, self._cluster).total
        return max(0, peak - USABLE_SHARE * self.memory), seconds * (LEAST_GAIN if spread.sharing else 1)

    @property
    def graphs(self) -> bool:
        return self.training.cuda_graphs and self.model.fused and self.model.shape.replayable

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self.gpu or OTHER_GPU, self.model.ranks, self.per_node, _INTERCONNECT)
