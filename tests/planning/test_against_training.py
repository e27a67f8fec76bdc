"""The planner's memory and traffic, against real steps of the trainer on the CPU."""

import json

import pytest
import torch

from benchmarks.cases.live_tensors import count_peak
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.shapes import MODELS, ModelShape
from tests.support import launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts tensors and collectives on the CPU")


@pytest.mark.parametrize(
    ("shape", "workload", "variant"),
    [
        (ModelShape(5, 96, 352, 3, 1, 32, 1500, tied=True, qkv_bias=True, model_type="qwen2"), "tiny", "default"),
        (ModelShape(12, 64, 320, 4, 4, 16, 700, tied=False, qkv_bias=False), "tiny", "recompute"),
        (ModelShape(3, 160, 400, 5, 1, 32, 6000, tied=False, qkv_bias=False), "tiny", "all-weights"),
    ],
)
def test_peak_memory_is_predicted_within_a_tenth(one_rank, shape, workload, variant):
    seen = count_peak("fp32", shape, workload, variant)
    model, largest = MemoryModel(**seen["memory_model"] | {"shape": shape}), seen["largest"]
    predicted = model.peak(largest["tokens"], seen["recomputed_layers"], largest["rows"], seen["trunk"])
    assert predicted == pytest.approx(seen["peak_bytes"], rel=0.1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rank", [16, None])
@pytest.mark.parametrize("gib", [24, 80])
def test_any_micro_batch_within_the_automatic_budget_fits(name, rank, gib):
    model, memory = MemoryModel(MODELS[name], rank, ranks=128, shard_weights=True), gib * 2**30
    budget = model.token_budget(memory, instruction=3300)
    for tokens in range(budget, 100, -997):
        assert model.peak(tokens, model.recomputed_layers(memory, tokens)) <= 0.9 * memory
    assert budget > 1 or model.peak(1000, model.shape.layers) > 0.9 * memory


def test_traffic_is_what_two_real_ranks_receive(tmp_path):
    statuses, output = launch.finish(launch.start_ranks(2, "-m", "tests.planning.count_traffic", tmp_path / "out"))
    assert statuses == [0, 0], output
    cases = json.loads((tmp_path / "out").read_text())
    assert {case["micro_batches"] for case in cases} == {1, 2}
    for case in cases:
        (gathered, reduced), (predicted_gathered, predicted_reduced) = case["counted"], case["predicted"]
        assert reduced == predicted_reduced > 0
        # When all weights are trained and sharded, about one layer is still there from the forward pass.
        kept = 0 if case["exact"] else 1.1 * case["layer"] * case["micro_batches"]
        assert 0 <= predicted_gathered - gathered <= kept
