"""The DeepSpeed ZeRO-3 engine: its config, and access to the fp32 state that it shards."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from torch import Tensor, nn

from pvminer_fast.config.schema import merge
from pvminer_fast.config.zero import given_settings
from pvminer_fast.errors import UserError
from pvminer_fast.models.memory import SUB_GROUP
from pvminer_fast.training import deepspeed_private as private
from pvminer_fast.training import ranks
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.scorer import Scorer

MOMENTS = ("exp_avg", "exp_avg_sq")
_EVERYTHING = 10**15


def deepspeed_config(setup: Setup) -> dict[str, Any]:
    training, shape = setup.config.training, setup.memory_model.shape
    zero_settings: dict[str, Any] = {
        "stage": 3,
        "overlap_comm": ranks.count() > 1,
        "contiguous_gradients": False,
        "reduce_bucket_size": shape.layer_parameters,
        "sub_group_size": SUB_GROUP,
        "stage3_prefetch_bucket_size": shape.layer_parameters,
        "stage3_max_live_parameters": 2 * shape.layer_parameters + shape.head_parameters,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 0 if setup.shards_weights else _EVERYTHING,
    }
    if setup.memory_model.gather_ranks:
        zero_settings["zero_hpz_partition_size"] = setup.memory_model.gather_ranks
    on_host = {"device": "cpu", "pin_memory": setup.device.type == "cuda"}
    if training.offload != "none":
        zero_settings["offload_optimizer"] = on_host
    if training.offload == "all":
        zero_settings["offload_param"] = on_host
    generated = {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # a step has as many micro-batches as its tokens need
        "gradient_clipping": training.max_grad_norm,
        "bf16": {"enabled": setup.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own would need a compiler
        "timers": {"throughput": {"enabled": False}},  # it waits for the device at every micro-batch
        "zero_optimization": zero_settings,
    }
    merged = merge(generated, given_settings(setup.config.deepspeed))
    group = merged["zero_optimization"].get("zero_hpz_partition_size", 1)
    if 1 < group < ranks.count() and ranks.count() % group:
        raise UserError(f"`zero_hpz_partition_size` is {group}. It must divide the number of ranks, {ranks.count()}.")
    return merged


class Engine:
    """Every method is collective: all ranks call it together."""

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        if setup.zero_holds_model:  # one gather and one set of hooks a layer, not one a projection
            for layer in scorer.get_submodule(f"model.{setup.memory_model.shape.family.layers}").children():
                zero.set_z3_leaf_module(layer, True)
        self.parameters = {
            name.removeprefix("model."): parameter
            for name, parameter in scorer.named_parameters()
            if parameter.requires_grad
        }
        self._adam = torch.optim.AdamW(
            self.parameters.values(), weight_decay=setup.config.training.weight_decay, fused=True
        )
        self.deepspeed, *_ = deepspeed.initialize(model=scorer, optimizer=self._adam, config=deepspeed_config(setup))
        private.spare_the_host_a_wait(self.deepspeed)

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over micro-batches and ranks."""
        self.deepspeed.backward(loss * ranks.count(), scale_wrt_gas=False)  # DeepSpeed averages the ranks

    @contextmanager
    def backward_afterwards(self, loss: Tensor) -> Iterator[None]:
        """`backward` for the forward pass just made, once those inside the block have had theirs."""
        resume = private.suspend_pass(self.deepspeed)
        yield
        resume()
        self.backward(loss)

    def update(self, learning_rate: float) -> float:
        """Return the gradient's norm before clipping. If that is not finite, no rank has changed a weight."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self.deepspeed.step()
        return float(self.deepspeed.get_global_grad_norm()) if self.deepspeed.was_step_applied() else math.nan

    def whole(self, name: str, part: str = "weight") -> Tensor:
        """A parameter's fp32 `weight`, or one of `MOMENTS`."""
        parameter = self.parameters[name]
        if part in MOMENTS:
            return zero.safe_get_full_optimizer_state(parameter, part)
        return zero.safe_get_full_fp32_param(parameter)

    def size(self, name: str) -> int:
        return private.whole_size(self.parameters[name])

    def assign(self, name: str, flat: Any, part: str = "weight") -> None:
        """Set a `weight` or a moment from its flattened values, of which only this rank's slice is read."""
        parameter, size = self.parameters[name], self.size(name)
        length = private.shard(parameter).numel()
        start = min(ranks.rank() * length, size)
        own = flat[start : min(start + length, size)]
        own = nn.functional.pad(own, (0, length - len(own)))
        if part in MOMENTS:
            zero.safe_set_local_optimizer_state(parameter, own, part)
        else:
            zero.safe_set_local_fp32_param(parameter, own)
            private.shard(parameter).copy_(own)
            private.drop_copies(parameter)

    def start_adam(self, step: int) -> None:
        """Create the state that Adam would have after `step` updates, for `assign` to fill."""
        for flat in private.master_weights(self.deepspeed):
            moments = {moment: torch.zeros_like(flat) for moment in MOMENTS}
            self._adam.state[flat] = {"step": torch.tensor(float(step), device=flat.device), **moments}

    def close(self) -> None:
        scorer = self.deepspeed.module
        self.deepspeed.destroy()
        private.forget_hpz_group()
        vars(scorer).clear()  # DeepSpeed's hooks keep it alive, and would keep the model with it
