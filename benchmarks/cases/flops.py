"""The arithmetic that a step executes on PyTorch's CPU kernels, against what its tree needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases.our_steps import VARIANTS, open_trainer, skip_reference
from benchmarks.cases.setups import model_shape
from benchmarks.harness.recorder import Recorder
from pvminer_fast.costs.work import Work
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks

Shape = Sequence[int]


def _attention(query: Shape, key: Shape, causal: bool, products: int) -> int:
    """The kernel skips what is above a causal diagonal, and nothing under a mask."""
    batch, heads, queries, size = query
    pairs = queries * (queries + 1) // 2 if causal else queries * key[2]
    return 2 * products * batch * heads * pairs * size


def _forward(query: Shape, key: Shape, value: Shape, dropout: float = 0, causal: bool = False, **_: Any) -> int:
    return _attention(query, key, causal, products=2)


def _backward(upstream: Shape, query: Shape, key: Shape, *rest: Any, **_: Any) -> int:
    return _attention(query, key, causal=rest[-1], products=5)  # it forms the scores again


def count_step(shape: ModelShape, workload: str) -> dict[str, float]:
    in_vocabulary = 0

    def product(*shapes: Shape, **_: Any) -> int:
        nonlocal in_vocabulary
        (rows, inner), (_inner, columns) = shapes[-2:]
        flops = 2 * rows * inner * columns
        in_vocabulary += flops * (shape.vocabulary in (inner, columns))
        return flops

    aten = torch.ops.aten
    formulas = {  # PyTorch's counter lacks the in-place product and the CPU's attention
        **dict.fromkeys((aten.mm, aten.addmm, aten.addmm_), product),
        aten._scaled_dot_product_flash_attention_for_cpu: _forward,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _backward,
    }
    with open_trainer("fp32", shape, workload, VARIANTS["no-recompute"], steps=1, data_steps=1) as trainer:
        skip_reference(trainer)
        step = trainer.prepare(trainer.examples)
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            trainer.step(step)
        work = sum((Work.of_tree(batch.edges) for batch in step.micro_batches), Work())
        return {
            "needed": work.flops(shape, trainer.setup.memory_model.lora_rank),
            "executed": counter.get_total_flops(),
            "vocabulary_products": in_vocabulary / (2 * work.rows * shape.head_parameters),
            "micro_batches": len(step.micro_batches),
        }


def flops(recorder: Recorder, model: str, workloads: Sequence[str]) -> None:
    with ranks.process_group():
        for workload in workloads:
            with recorder.measuring("flops", precision="fp32", model=model, workload=workload) as row:
                row.values = count_step(model_shape(model), workload)
