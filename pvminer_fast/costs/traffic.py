"""What one rank receives in one step: from ZeRO-3, as our engine configures it, and of the shared instruction."""

from typing import NamedTuple, Self

from pvminer_fast.batching.spread import Spread
from pvminer_fast.costs.hardware import HOP_SECONDS, Cluster
from pvminer_fast.models.memory import MemoryModel


class Exchange(NamedTuple):
    """How a step shares its instruction."""

    team: int = 1
    width: float = 0  # the tokens in each rank's slice
    held: bool = False

    @classmethod
    def of(cls, spread: Spread) -> Self:
        return cls(spread.sharing.team, spread.sharing.width, spread.held) if spread.sharing else cls()


ALONE = Exchange()


class Flow(NamedTuple):
    """Collectives over `ranks` neighbours, on tensors that have so many bytes when whole."""

    whole: float
    collectives: float
    ranks: int

    @property
    def received(self) -> float:
        return self.whole * (self.ranks - 1) / self.ranks

    def seconds(self, cluster: Cluster) -> float:
        return self.received / cluster.ring_rate(self.ranks) + self.collectives * (self.ranks - 1) * HOP_SECONDS


class Traffic(NamedTuple):
    weights: Flow  # gathered from all ranks
    near_weights: Flow  # gathered from the second copy, within a group
    gradients: Flow
    keys: Flow  # and values, of the instruction
    key_gradients: Flow

    @property
    def received(self) -> float:
        return sum(flow.received for flow in self)


def step_traffic(model: MemoryModel, passes: float, exchange: Exchange = ALONE) -> Traffic:
    """Gradients are reduced in fp32 after each pass. Whole weights are gathered once, after the update.

    A second copy of a trained weight is made anew from its first gathering in each step.
    """
    shape, group = model.shape, model.gather_ranks
    reductions = passes * (1 if model.lora_rank else shape.layers + 2)
    gathered, gathers = float(model.trainable), 1.0 if model.lora_rank else 12 * shape.layers
    near = near_gathers = 0.0
    if model.shard_weights:  # for forward and again for backward, except for the embedding
        twice = shape.layers * shape.layer_parameters + shape.hidden + shape.lora_parameters(model.lora_rank or 0)
        total, calls = passes * (2 * twice + 3 * shape.head_parameters), passes * (2 * shape.layers + 7)
        if group:
            gathers = 1 if model.lora_rank else shape.layers + 3
            near, near_gathers = total - gathered, calls - gathers
        else:
            gathered, gathers = total, calls
    keys = shape.layers * exchange.team * exchange.width * shape.shared_width
    return Traffic(
        Flow(model.width * gathered, gathers, model.ranks),
        Flow(model.width * near, near_gathers, group or 1),
        Flow(4 * model.trainable * passes, reductions, model.ranks),
        Flow(model.width * keys, shape.layers, exchange.team),
        Flow(4 * keys, shape.layers, exchange.team),
    )
