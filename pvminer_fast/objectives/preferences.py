"""The preference term of each objective, for every pair. To add one, write its function and name it in the config."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from pvminer_fast.config import ObjectiveConfig


class Rewards(NamedTuple):
    """One side of each pair."""

    r: Tensor  # sum of w (l - m); without a reference, m is 0
    n: Tensor  # the answer's length


def dpo(chosen: Rewards, rejected: Rewards, objective: ObjectiveConfig) -> Tensor:
    return -logsigmoid(objective.beta * (chosen.r - rejected.r))


def ipo(chosen: Rewards, rejected: Rewards, objective: ObjectiveConfig) -> Tensor:
    return (chosen.r / chosen.n - rejected.r / rejected.n - 1 / (2 * objective.beta)) ** 2


def simpo(chosen: Rewards, rejected: Rewards, objective: ObjectiveConfig) -> Tensor:
    return -logsigmoid(objective.beta * (chosen.r / chosen.n - rejected.r / rejected.n) - objective.margin)


def cal_dpo(chosen: Rewards, rejected: Rewards, objective: ObjectiveConfig) -> Tensor:
    target = 1 / (2 * objective.beta)
    return -logsigmoid(chosen.r - rejected.r) + (chosen.r - target) ** 2 + (rejected.r + target) ** 2


def dpop(chosen: Rewards, rejected: Rewards, objective: ObjectiveConfig) -> Tensor:
    return -logsigmoid(objective.beta * (chosen.r - rejected.r - objective.penalty * (-chosen.r).relu()))


PREFERENCES: dict[str, Callable[[Rewards, Rewards, ObjectiveConfig], Tensor]] = {
    "pvminer": dpo,  # with token weights, the gate and class weights, which any objective can be given
    "dpo": dpo,
    "ipo": ipo,
    "simpo": simpo,
    "cal_dpo": cal_dpo,
    "dpop": dpop,
}
