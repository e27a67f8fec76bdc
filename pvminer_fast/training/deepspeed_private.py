"""Every name of DeepSpeed's that is not in its documented interface. A test fails when one of them changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import compiler
from deepspeed.utils import groups
from torch import Tensor


@contextmanager
def without_compiled_ops() -> Iterator[None]:
    """Reading this table would run a compiler probe for each op, and then build one that takes half a minute."""
    deepspeed.ops.__compatible_ops__ = {}
    try:
        yield
    finally:
        del deepspeed.ops.__compatible_ops__


def import_muon_uncompiled() -> None:
    """ZeRO-3 imports this optimizer only to see that ours is another, and `torch.compile` takes seconds to wrap it."""
    with mock.patch.object(compiler, "compile", lambda: compiler.dummy_decorator):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def whole_size(parameter: Any) -> int:
    return parameter.ds_numel


def shard(parameter: Any) -> Tensor:
    """This rank's slice of the flattened parameter, padded to the same length on every rank."""
    return parameter.ds_tensor


def drop_copies(parameter: Any) -> None:
    """After a change to the shard, forget the gathered copy and the one that `zero_hpz_partition_size` keeps."""
    parameter.partition(has_been_updated=False)
    parameter.ds_secondary_tensor = None  # only now, as partitioning fills it from the gathered copy


def master_weights(engine: Any) -> list[Tensor]:
    """The flat fp32 tensors by which the optimizer knows its state."""
    return engine.optimizer.fp32_partitioned_groups_flat


def spare_the_host_a_wait(engine: Any) -> None:
    """After each backward, ZeRO-3 makes the host wait for its stream of reductions.

    While the gradients stay on the GPU, it is enough that later kernels do. The object is DeepSpeed's own, also where
    it names the default stream.
    """
    stream = engine.optimizer.reduce_and_partition_stream  # None on a CPU
    if stream is not None and not engine.optimizer.offload_optimizer:
        stream.synchronize = lambda: get_accelerator().current_stream().wait_stream(stream)


def suspend_pass(engine: Any) -> Callable[[], None]:
    """After a forward pass, note where ZeRO-3 stands. The result takes it back there, for that pass's backward.

    Each forward resets the counts that tell it when to release a layer's weights, and its place in the order by
    which it fetches them ahead. Without this, the backward would gather the whole model and wait for each layer.
    """
    coordinator, prefix = engine.optimizer.parameter_offload.get_param_coordinator(), "_PartitionedParameterCoordinator"
    counts = {
        module: module.ds_grads_remaining for module in engine.module.modules() if "ds_grads_remaining" in vars(module)
    }
    place = getattr(coordinator, f"{prefix}__step_id")

    def resume() -> None:
        for module, count in counts.items():
            module.ds_grads_remaining = count
        if not coordinator.is_invalid_trace():
            coordinator.reset_step()
            setattr(coordinator, f"{prefix}__step_id", place)
            queue = getattr(coordinator, f"{prefix}__param_queue")
            while queue and queue[0].step_id_last_used_at < place:
                queue.popleft()

    return resume


def forget_hpz_group() -> None:
    """The group of `zero_hpz_partition_size` is global: the next job in this process would use it, or fail on it."""
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
