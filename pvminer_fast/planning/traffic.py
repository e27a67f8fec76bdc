"""What ZeRO-3 sends in one step, as our engine configures it."""

from typing import NamedTuple

from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.planning.hardware import HOP_SECONDS, Cluster


class Traffic(NamedTuple):
    """The bytes that one rank receives, and the collectives that bring them."""

    gathered: float
    reduced: float
    collectives: float

    def seconds(self, cluster: Cluster) -> float:
        return (self.gathered + self.reduced) / cluster.ring_rate + self.collectives * (cluster.gpus - 1) * HOP_SECONDS


def step_traffic(model: MemoryModel, micro_batches: float) -> Traffic:
    """Gradients are reduced in fp32 after each micro-batch. Whole weights are gathered once, after the update."""
    shape, others = model.shape, (model.ranks - 1) / model.ranks
    reductions = micro_batches * (1 if model.lora_rank else shape.layers + 2)
    if model.shard_weights:  # for forward and again for backward, except for the embedding
        twice = shape.layers * shape.layer_parameters + shape.hidden + shape.lora_parameters(model.lora_rank or 0)
        gathered = micro_batches * (2 * twice + 3 * shape.head_parameters)
        gathers = micro_batches * (2 * shape.layers + 7)
    else:
        gathered, gathers = model.trainable, 1 if model.lora_rank else 12 * shape.layers
    return Traffic(others * model.width * gathered, others * 4 * model.trainable * micro_batches, gathers + reductions)
