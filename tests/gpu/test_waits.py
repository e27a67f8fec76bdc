"""The host runs ahead of the GPU from one micro-batch to the next."""

import torch

from benchmarks.cases.our_steps import VARIANTS, open_trainer
from benchmarks.cases.setups import model_shape


def test_micro_batches_never_wait_for_the_gpu(gpu, one_rank):
    with open_trainer("bf16", model_shape("qwen2.5-1.5b", 2), "tiny", VARIANTS["cut"], 2, 1) as trainer:
        trainer.score_reference()
        step = trainer.prepare(trainer.examples)
        trainer.step(step)
        assert len(step.micro_batches) == 3
        torch.cuda.set_sync_debug_mode("error")
        try:
            held, *others = step.micro_batches
            with trainer.engine.backward_afterwards(trainer._loss_sums(held)["loss"]):
                for batch in others:
                    trainer.engine.backward(trainer._loss_sums(batch)["loss"])
        finally:
            torch.cuda.set_sync_debug_mode("default")
