"""The fast path gives the loss and gradients of separate sequences with full logits."""

import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pvminer_fast.training.reference import example_key
from tests.support import forked, lockstep, pairs
from tests.support.marks import slow
from tests.support.plain import with_lora
from tests.support.tiny import save_tiny_model

SHARDED = {"shard_weights": True}
SHARING = {"share_instruction": True}
CUT = {"tokens_per_micro_batch": 1, "max_steps": 2}
SCENARIOS = {
    "lora": ("qwen", {}),
    "lora, sharded, one example a micro-batch": ("qwen", {"training": SHARDED | {"tokens_per_micro_batch": 1}}),
    "lora, sharded, untied, recomputed": ("llama", {"training": SHARDED | {"recompute": True}}),
    "from an adapter, offloaded": ("adapter", {"training": {"offload": "all", "tokens_per_micro_batch": 250}}),
    "all weights, tied, sharded": ("qwen", {"lora": None, "training": SHARDED | {"tokens_per_micro_batch": 250}}),
    "all weights, untied, sharded, recomputed, sft": (
        "llama",
        {"lora": None, "objective": {"name": "sft"}, "training": SHARDED | {"recompute": True}},
    ),
    "all weights, whole, offloaded": ("llama", {"lora": None, "training": {"offload": "optimizer"}}),
    "two instructions, cut": (
        "adapter",
        {"instructions": pairs.TWO_INSTRUCTIONS, "training": CUT | SHARING | {"recompute": True}},
    ),
    "nothing shared, cut": ("adapter", {"training": CUT | {"share_instruction": False}}),
}


@pytest.fixture(scope="module")
def scenarios(tiny_qwen, tiny_llama, sft_adapter):
    models = {"qwen": tiny_qwen, "llama": tiny_llama, "adapter": sft_adapter}
    return {name: {"model": str(models[model]), **settings} for name, (model, settings) in SCENARIOS.items()}


@pytest.fixture(scope="module")
def on_two_ranks(scenarios, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "scenarios.json"
    path.write_text(json.dumps(scenarios))
    statuses, output = forked.run(ranks=2, prepare=partial(lockstep.compare_all, path))
    assert statuses == [0, 0], output
    return json.loads(path.with_name("results.json").read_text())


def assert_exact(result):
    assert max(result[name] for name in ("loss", "gradient", "norm", "validation")) < 1e-4, result


@pytest.mark.parametrize("name", SCENARIOS)
def test_one_rank(one_rank, scenarios, name):
    result = lockstep.compare(scenarios[name])
    assert_exact(result)
    assert (result["tokens"] < 1.1) == (
        "nothing shared" not in name
    ) or torch.cuda.is_available()  # as Python bounds it
    assert any(0 < share < 1 for share in result["gate_shares"])
    assert (result["micro_batches"] > 1) == ("tokens_per_micro_batch" in SCENARIOS[name][1].get("training", {}))


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(on_two_ranks, name):
    """The second step has one example, so one rank runs a filler."""
    assert_exact(on_two_ranks[name])
    assert (on_two_ranks[name]["tokens"] < 1.1) == ("nothing shared" not in name)
    if "sharded" in name:
        assert on_two_ranks[name]["share_held"] < 0.51


@pytest.mark.parametrize(("lora", "budget"), [({"rank": 4, "alpha": 6}, 1), slow(None, "auto")])
def test_through_the_triton_kernels(one_rank, tiny_qwen, lora, budget):
    training = SHARDED | {"kernels": "triton", "max_steps": 2, "examples_per_step": 2}
    training |= {"tokens_per_micro_batch": budget, "share_instruction": True}
    assert_exact(lockstep.compare({"model": str(tiny_qwen), "lora": lora, "training": training}))


@pytest.mark.parametrize("objective", [
    {"name": "dpo"}, {"name": "ipo"}, {"name": "simpo"}, {"name": "cal_dpo"}, {"name": "dpop"}, {"name": "sft"},
    {"normalize": True}, {"weights": {"divergence": 1.5, "span": 0}, "gate_scaffold": 0},
    {"weights": {"scaffold": 1}, "normalize": True, "threshold": 0.66},
], ids=str)  # fmt: skip
def test_objectives(one_rank, sft_adapter, objective):
    result = lockstep.compare({"model": str(sft_adapter), "objective": objective, "training": {"max_steps": 2}})
    assert_exact(result)
    if objective.get("name") == "dpo":
        assert result["losses"][0] == pytest.approx(math.log(2), abs=1e-4)
        assert result["losses"][1] != pytest.approx(math.log(2), abs=1e-2)


@pytest.mark.parametrize(("name", "options"), [
    ("sft", {"gate_weight": 0.7, "gate_scaffold": 0.3}),
    ("sft", {"class_weights": "inverse_frequency", "weights": {"code": 2, "scaffold": 0.5}}),
    *((name, {"gate_weight": 0.7}) for name in ("dpo", "ipo", "simpo", "cal_dpo", "dpop")),
    *((name, {"class_weights": "inverse_frequency"}) for name in ("dpo", "simpo", "dpop")),
    *((name, {"class_weights": "effective_number", "class_weight_power": 0.5}) for name in ("ipo", "cal_dpo")),
], ids=str)  # fmt: skip
def test_a_baseline_takes_the_gate_and_class_weights_only_when_asked(one_rank, sft_adapter, name, options):
    settings = {"model": str(sft_adapter), "training": {"max_steps": 1}}
    result = lockstep.compare(settings | {"objective": {"name": name, **options}})
    assert_exact(result)
    assert 0 < result["gate_shares"][0] < 1
    trainer, plain = lockstep.start(settings | {"objective": {"name": name}})
    assert (plain.objective.gate_weight, set(plain.class_weights.values())) == (0, {1})
    assert result["losses"][0] != pytest.approx(plain.backward(next(trainer.steps()).examples), rel=1e-3)
    trainer.engine.close()


def test_a_models_attention_dropout_is_left_off(one_rank, tmp_path):
    model = str(save_tiny_model(tmp_path, "llama", attention_dropout=0.5))
    assert_exact(lockstep.compare({"model": model, "lora": None, "training": {"max_steps": 1}}))


def test_an_adapter_on_some_projections_with_rslora(one_rank, tiny_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    with_lora(model, 4, 6, ["q_proj", "v_proj", "up_proj"], use_rslora=True, init_lora_weights=False).save_pretrained(
        tmp_path
    )
    assert_exact(lockstep.compare({"model": str(tmp_path), "training": {"max_steps": 2}}))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_one_message_does_not_reach_another(one_rank, tiny_qwen, kernels):
    trainer, _ = lockstep.start(
        {"model": str(tiny_qwen), "objective": {"name": "sft"}, "training": {"kernels": kernels}}
    )
    first, second, *_ = trainer.examples
    edited = replace(first, rest=np.concatenate([first.rest[:-9], [7] * 40, first.rest[-9:]]))
    before, after = trainer.logprobs([first, second]), trainer.logprobs([edited, second])
    np.testing.assert_allclose(after[example_key(second)], before[example_key(second)], rtol=1e-5)
    assert np.abs(after[example_key(edited)] - before[example_key(first)]).max() > 0.01
