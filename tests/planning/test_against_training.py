"""The planner's memory and traffic, against real steps of the trainer on the CPU."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases.live_tensors import count_peak
from benchmarks.report.planner import predicted_peak
from pvminer_fast.models.memory import Batch, MemoryModel
from pvminer_fast.models.named import MODELS
from pvminer_fast.models.shapes import ModelShape
from tests.planning.count_traffic import count_all
from tests.support import forked

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts tensors and collectives on the CPU")


@pytest.mark.parametrize(
    ("shape", "workload", "variant"),
    [
        (ModelShape(5, 96, 352, 3, 1, 32, 1500, tied=True, qkv_bias=True, model_type="qwen2"), "tiny", "default"),
        (ModelShape(12, 64, 320, 4, 4, 16, 700, tied=False, qkv_bias=False), "tiny", "recompute"),
        (ModelShape(3, 160, 400, 5, 1, 32, 6000, tied=False, qkv_bias=False), "tiny", "all-weights"),
        (ModelShape(7, 96, 352, 4, 2, 24, 900, tied=True, qkv_bias=False), "tiny", "cut"),
    ],
)
def test_peak_memory_is_predicted_within_a_tenth(one_rank, shape, workload, variant):
    seen = count_peak("fp32", shape, workload, variant)
    predicted = predicted_peak(SimpleNamespace(values=seen))
    assert predicted == pytest.approx(seen["peak_bytes"], rel=0.1)


DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 48}


@pytest.mark.parametrize(("model_type", "own", "variant"), [
    ("qwen3_5_text", {"pattern": "rrrf", "changes": DELTA_NET}, "recompute"),
    ("qwen3_moe", {"changes": EXPERTS}, "all-weights"),
])  # fmt: skip
def test_a_recurrence_and_experts_are_not_underestimated(one_rank, model_type, own, variant):
    seen = count_peak("fp32", ModelShape(4, 128, 320, 4, 1, 32, 700, False, False, model_type, **own), "tiny", variant)
    assert 0.95 < predicted_peak(SimpleNamespace(values=seen)) / seen["peak_bytes"] < 1.25


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rank", [16, None])
@pytest.mark.parametrize("gib", [24, 80])
def test_any_micro_batch_within_the_automatic_budget_fits(name, rank, gib):
    model, memory = MemoryModel(MODELS[name], rank, ranks=128, shard_weights=True), gib * 2**30
    budget = max(1, model.capacity(memory, model.shape.layers))
    for tokens in range(budget, 100, -997):
        assert model.peak(Batch.worst(tokens), model.recomputed_layers(memory, tokens)) <= 0.9 * memory
    assert budget > 1 or model.peak(Batch.worst(1000), model.shape.layers) > 0.9 * memory


@pytest.mark.slow
def test_traffic_is_what_four_real_ranks_receive_alone_and_in_groups_of_two(tmp_path):
    statuses, output = forked.run(ranks=4, prepare=partial(count_all, tmp_path / "out"))
    assert statuses == [0] * 4, output
    cases = json.loads((tmp_path / "out").read_text())
    assert {case["passes"] for case in cases} == {1, 3}
    assert sum(case["counted"]["gathered 2"] > 0 for case in cases) == 3
    for case in cases:
        counted, predicted = case["counted"], case["predicted"]
        assert counted["reduced 4"] == predicted["reduced 4"] > 0 and case["fetches_ahead"]
        # When all weights are trained and sharded, about one layer is still there from the forward pass.
        kept = 0 if case["exact"] else 1.1 * case["layer"] * case["passes"]
        assert all(0 <= predicted[name] - counted[name] <= kept for name in counted), case
