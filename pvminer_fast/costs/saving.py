"""How many tokens the tree saves."""

import math
from itertools import islice
from typing import NamedTuple

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import Examples, pairwise_tokens, step_examples
from pvminer_fast.config import Config
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.support import check_supported


class TokenSaving(NamedTuple):
    """Mean tokens a step, over all ranks."""

    pairwise: float
    computed: float

    @property
    def ratio(self) -> float:
        return self.pairwise / self.computed


def token_saving(examples: Examples, config: Config, arranger: Arranger) -> TokenSaving:
    """Over the first 20 steps."""
    steps, ranks = list(islice(step_examples(examples, config), 20)), range(arranger.model.ranks)
    groups = (each for spread in map(arranger, steps) for rank in ranks for each in spread.of_rank(rank))
    computed = sum(len(build_micro_batch(group, config.objective, part=part).edges.nodes) for group, part in groups)
    return TokenSaving(sum(map(pairwise_tokens, steps)) / len(steps), computed / len(steps))


def ample_arranger(config: Config, source: ModelSource, ranks: int = 1) -> Arranger:
    """For ranks of one node that are never short of memory, and whose time is all arithmetic."""
    return Arranger(config.training, MemoryModel(check_supported(source), 1, ranks), math.inf, per_node=ranks)
