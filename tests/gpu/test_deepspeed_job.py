"""Whole jobs through the `deepspeed` launcher and NCCL: loading, the reference pass, validation, saving, resuming."""

import os
import shutil

import pytest
import torch

from tests.support import launch
from tests.support.jobs import losses, saved, tiny_job, weights
from tests.support.pairs import write_pairs


def train(config, gpus):
    """On the first of the GPUs that we were given, or with 0 on the CPU."""
    visible = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus])
    launcher = ["deepspeed", "--master_addr", "127.0.0.1", "--master_port", launch.free_port(), "--module"]
    command = [*(launcher if gpus else ["python", "-m"]), "pvminer_fast.train", "--config", saved(config)]
    statuses, output = launch.finish([launch.start(*command, CUDA_VISIBLE_DEVICES=visible)])
    assert statuses == [0], output
    return output


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize(("lora", "training"), [
    ({}, {}), (None, {"shard_weights": True}), ({}, {"offload": "all", "precision": "bf16"}),
], ids=str)  # fmt: skip
def test_a_resumed_job_follows_the_same_job_on_a_cpu(tiny_qwen, tmp_path, gpus, lora, training):
    """Each epoch's last step has one example, which leaves a second GPU with a filler."""
    if torch.cuda.device_count() < gpus:
        pytest.skip("needs two GPUs")
    data, settings = write_pairs(tmp_path / "pairs.jsonl"), {"lora": lora, "training": training | {"save_every": 3}}
    config, on_cpu = (tiny_job(tiny_qwen, tmp_path / name, data, settings) for name in ("gpu", "cpu"))
    train(on_cpu, 0)
    train(config, gpus)
    unbroken = weights(config)
    for late in ("adapter" if config.lora else "model", "checkpoints/step-00000006"):
        shutil.rmtree(config.output_dir / late)
    assert "Resuming after step 3" in train(config, gpus)

    tolerance = 5e-2 if config.training.precision == "bf16" else 1e-3
    for name in ("metrics", "validation"):
        assert losses(config, name) == pytest.approx(losses(on_cpu, name), rel=tolerance)
    torch.testing.assert_close(weights(config), unbroken, rtol=0, atol=1e-3)
