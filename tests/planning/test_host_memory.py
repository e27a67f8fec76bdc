"""`--mem` against the tensors that DeepSpeed really holds."""

import re

import pytest
import torch

from pvminer_fast.planning.host_memory import offloaded
from pvminer_fast.training import deepspeed_private
from tests.support import lockstep


def rounded_up(tensor):
    return 1 << (tensor.untyped_storage().nbytes() - 1).bit_length()


@pytest.mark.parametrize("lora", [{}, None])
@pytest.mark.parametrize("sub_group", [3000, 10**9])
def test_the_offloaded_state_is_covered_with_its_pinned_buffers_rounded_up(one_rank, tiny_llama, lora, sub_group):
    settings = {"lora": lora, "objective": {"name": "sft"}, "training": {"precision": "bf16"}}
    zero = {"zero_optimization": {"sub_group_size": sub_group, "offload_optimizer": {"device": "cpu"}}}
    trainer, _ = lockstep.start({"model": str(tiny_llama), **settings, "deepspeed": zero})
    trainer.step(next(trainer.steps()))
    optimizer, masters = trainer.engine.deepspeed.optimizer, deepspeed_private.master_weights(trainer.engine.deepspeed)
    pinned = [*masters, *(master.grad for master in masters), optimizer.grad_partitions_flat_buffer]
    moments = [
        value
        for state in optimizer.optimizer.state.values()
        for value in state.values()
        if torch.is_tensor(value) and value.dim()
    ]
    model = trainer.setup.memory_model
    assert sum(tensor.nbytes for tensor in (*pinned, *moments)) == 20 * model.trainable
    held = sum(map(rounded_up, pinned)) + sum(tensor.nbytes for tensor in moments)
    assert held <= offloaded(model, trainer.config) < 1.25 * held
    trainer.engine.close()


def test_the_script_asks_for_the_state_of_70b(plan, tmp_path):
    plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", tmp_path, "lora=null", "training.offload=optimizer")
    gib = int(re.search(r"--mem=(\d+)G", (tmp_path / "job.sbatch").read_text())[1])
    # Each of a node's ranks has 4.41e9 parameters: moments of 32.9 GiB, 16.4 GiB of gradients pinned as 32, and twice
    # 22 sub-groups pinned as 1 GiB. The first rank also holds the 131.4 GiB that it saves.
    tensors = 8 * (32.9 + 32 + 2 * 22) + 131.4
    assert tensors + 8 * 8 < gib < 1.3 * tensors
