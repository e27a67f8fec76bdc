"""From a micro-batch's scores to its loss: class weight x (preference + gate_weight x gate)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.batching.micro_batch import MicroBatch
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.objectives.preferences import PREFERENCES, Rewards
from pvminer_kernels import AnswerScores
from pvminer_kernels.backend import send


class SideConstants(NamedTuple):
    """The per-side fields of a `MicroBatch`, as tensors."""

    reference: Tensor
    weight_sums: Tensor
    lengths: Tensor
    class_weights: Tensor

    @classmethod
    def of(cls, batch: MicroBatch, device: torch.device) -> Self:
        return cls(*send(np.stack([getattr(batch, name) for name in cls._fields]), device))


def loss_divisor(examples: Sequence[TokenizedExample], objective: ObjectiveConfig) -> int:
    """What the summed losses of a whole step are divided by: its pairs, or in SFT its gold tokens."""
    return sum(len(each.answers) - 1 if objective.uses_pairs else len(each.answers[0].ids) for each in examples)


def loss_sums(scores: AnswerScores, sides: SideConstants, objective: ObjectiveConfig) -> dict[str, Tensor]:
    """The sum of the losses under `loss`, and the other sums that `averages` needs. Sums add over micro-batches."""
    chosen, rejected = slice(0, None, 2 if objective.uses_pairs else 1), slice(1, None, 2)
    class_weights, lengths = sides.class_weights[chosen], sides.lengths[chosen]
    gate = class_weights * scores.gated[chosen] / scores.gate_mass[chosen].clamp(min=1)
    terms = {"logps/chosen": scores.total[chosen], "gated": scores.gated_tokens[chosen], "tokens": lengths}
    if objective.uses_pairs:
        r = scores.weighted - sides.reference
        if objective.normalize:
            r = r / torch.where(sides.weight_sums > 0, sides.weight_sums, 1)
        pair = Rewards(r[chosen], lengths), Rewards(r[rejected], sides.lengths[rejected])
        terms["loss/preference"] = main = class_weights * PREFERENCES[objective.name](*pair, objective)
        rewards = objective.beta * r.detach()
        terms["logps/rejected"] = scores.total[rejected]
        terms["rewards/chosen"], terms["rewards/rejected"] = rewards[chosen], rewards[rejected]
        terms["rewards/margins"] = margins = rewards[chosen] - rewards[rejected]
        terms["rewards/accuracies"] = margins > 0
    else:
        terms[f"loss/{objective.name}"] = main = -class_weights * scores.weighted
        gate = gate * lengths
    terms["loss/gate"] = gate = objective.gate_weight * gate
    terms["count"] = torch.ones_like(lengths)
    with torch.no_grad():
        sums = dict(zip(terms, torch.stack(list(terms.values())).sum(1), strict=True))
    return {"loss": (main + gate).sum(), **sums}


def averages(sums: Mapping[str, float], divisor: int) -> dict[str, float]:
    """The figures of `metrics.jsonl`, from `loss_sums` added over a step."""
    losses = {name: value / divisor for name, value in sums.items() if name.startswith("loss")}
    means = {name: value / sums["count"] for name, value in sums.items() if name.startswith(("logps", "rewards"))}
    return losses | {"gate/share": sums["gated"] / sums["tokens"]} | means
