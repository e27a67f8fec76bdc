"""The host memory that a job needs on one node."""

import math

from pvminer_fast.config import Config
from pvminer_fast.config.zero import zero_settings
from pvminer_fast.costs.hardware import GIB
from pvminer_fast.models.memory import SUB_GROUP, MemoryModel

PROCESS_GIB = 16  # assumed, for each rank: the libraries, CUDA and NCCL, and the examples
CHECKPOINT_BYTES = 12  # of a trained parameter: its fp32 weight and Adam's two moments


def _pinned(size: float) -> float:
    """PyTorch rounds a pinned buffer up to a power of two."""
    return 2 ** math.ceil(math.log2(size))


def offloaded(model: MemoryModel, config: Config) -> float:
    """The bytes that ZeRO-3 keeps on the host for one rank of a GPU job."""
    zero, shape, own = zero_settings(config.deepspeed), model.shape, model.trainable / model.ranks
    offload, total = config.training.offload, 0.0
    if zero.get("offload_optimizer", {}).get("device", "none" if offload == "none" else "cpu") == "cpu":
        # Adam's moments are not pinned. The accumulated gradients are one pinned buffer. The master weights and the
        # gradients that Adam reads are one for each sub-group, which ends with the parameter that fills it.
        size = zero.get("sub_group_size", SUB_GROUP)
        largest = own if model.lora_rank else min(own, size + shape.head_parameters / model.ranks)
        total += 8 * own + _pinned(4 * own) + 2 * min(8 * own, math.ceil(own / size) * _pinned(4 * largest))
    if zero.get("offload_param", {}).get("device", "cpu" if offload == "all" else "none") == "cpu":
        # Each weight's shard is pinned alone. Trained ones move to one buffer, but PyTorch keeps the old ones.
        group = zero.get("zero_hpz_partition_size", 1)
        share = 1 / model.ranks + (1 / min(group, model.ranks) if group > 1 else 0)
        total += 2 * model.width * shape.parameters * share + _pinned(model.width * own)
    return total


def tensor_bytes(model: MemoryModel, config: Config, ranks_on_node: int) -> float:
    """What is offloaded, one copy of the weights as they load or are saved, and one round of a checkpoint."""
    shape = model.shape
    others = max(shape.hidden * shape.mlp, shape.hidden * shape.query_width, shape.expert_parameters)
    in_round = model.trainable if model.lora_rank else 2 * shape.head_parameters + ranks_on_node * others
    return ranks_on_node * offloaded(model, config) + model.width * shape.parameters + CHECKPOINT_BYTES * in_round


def host_memory_gib(model: MemoryModel, config: Config, ranks_on_node: int) -> int:
    return math.ceil(PROCESS_GIB * ranks_on_node + tensor_bytes(model, config, ranks_on_node) / GIB)
