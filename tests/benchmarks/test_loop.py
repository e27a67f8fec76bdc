"""What a step costs, in counts that do not depend on the machine's speed."""

from dataclasses import replace

import pytest
import torch

from benchmarks.cases.flops import count_step
from benchmarks.cases.loop import our_step, stock_step, waits_of
from benchmarks.cases.setups import MODELS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the CPU's kernels; tests/gpu has the GPU's")


def test_a_further_micro_batch_adds_no_wait_for_the_device(one_rank):
    one, two = (waits_of(our_step("default", MODELS["tiny"], "tiny-chat", count)) for count in (1, 2))
    assert one == two
    assert "Trainer._add_up" in one


def test_the_count_of_waits_sees_those_of_the_stock_loop(one_rank):
    one, two = (waits_of(stock_step(MODELS["tiny"], "tiny-chat", count)) for count in (1, 2))
    assert len(two) > len(one)
    assert "DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue" in one


def test_a_step_executes_little_more_than_its_tree_needs(one_rank):
    found = count_step(replace(MODELS["smollm2-135m-slice"], vocabulary=521), "tiny")
    assert found["executed"] == pytest.approx(found["needed"], rel=0.15)
    assert (found["vocabulary_products"], found["micro_batches"]) == (2, 1)
