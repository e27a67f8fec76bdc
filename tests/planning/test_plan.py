"""`pvminer-fast plan` as users call it."""

import json
import subprocess
import sys

import pytest

from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.steps import token_saving
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import load_config


def test_70b_does_not_fit_one_80_gb_gpu_and_fits_eight(plan):
    one, eight = (plan("--model", "llama-3.3-70b", "--gpu", "h100-80gb", "--gpus", count) for count in (1, 8))
    assert one["parameters"] == eight["parameters"] == 70_553_706_496
    assert (one["fits"], one["pairs_per_second"]) == (False, None)
    assert one["peak_memory_gib"] > 2 * one["parameters"] / 2**30
    assert eight["fits"] and eight["sharded"] and eight["peak_memory_gib"] < 80
    assert sum(eight["memory_gib"].values()) == pytest.approx(eight["peak_memory_gib"])
    assert eight["gpu_hours"] == pytest.approx(8 * eight["hours"])
    assert eight["basis"] == "projected"
    assert one["smallest_gpus"] == min(row["gpus"] for row in one["scaling"] if row["fits"]) > 2


def test_no_step_is_faster_than_the_data_sheet_allows(plan):
    answer = plan("--model", "meta-llama/Llama-3.1-8B-Instruct")
    floor = 4 * 7e9 * answer["tokens_per_step"] / 989e12  # two products with each of the layers' weights
    assert floor < answer["step_seconds"] < 3 * floor
    assert answer["pairs_per_second"] == pytest.approx(24 / answer["step_seconds"])
    steps = 3 * 138 * answer["step_seconds"] / 3600
    assert steps < answer["hours"] < 1.3 * steps  # the reference pass is the rest


def test_each_gpu_pays_for_the_instruction_so_more_stop_helping(plan):
    fixed = plan("--model", "llama-3.1-8b", "--gpus", 4, "training.examples_per_step=8")
    assert all(row["tokens_per_step"] > 3300 for row in fixed["scaling"])
    assert fixed["scaling"][-1]["pairs_per_second"] < 2.5 * fixed["scaling"][0]["pairs_per_second"]
    assert any("will not help" in line and "instruction" in line for line in fixed["advice"])
    chat = plan("--model", "llama-3.1-8b", "--workload", "chat")
    assert not any("will not help" in line for line in chat["advice"])


def test_a_slow_network_matters_only_between_nodes(plan):
    fast, slow = (
        plan("--model", "llama-3.3-70b", "--gpus", 8, "--interconnect", rate) for rate in (400, "ethernet-25")
    )
    assert fast["step_seconds"] == slow["step_seconds"]
    assert slow["scaling"][-1]["step_seconds"] > 5 * fast["scaling"][-1]["step_seconds"]
    assert any("communication" in line for line in slow["advice"])


def test_a_users_data_gives_the_tokens_that_training_would_compute(plan, user_config):
    config = load_config(user_config)
    examples = load_examples(config.data.train, config, ChatTokenizer.load(config.model))
    answer = plan("--config", user_config, "--gpus", 2)
    assert (answer["examples"], answer["examples_per_step"]) == (len(examples), 8)
    assert answer["token_saving"] == pytest.approx(token_saving(examples, config, ranks=2).ratio, rel=0.05)


def test_a_model_is_a_folder_or_its_config_file(plan, tiny_llama):
    from transformers import AutoModelForCausalLM

    counted = AutoModelForCausalLM.from_pretrained(tiny_llama).num_parameters()
    assert [plan("--model", path)["parameters"] for path in (tiny_llama, tiny_llama / "config.json")] == [counted] * 2


def test_it_loads_neither_torch_nor_transformers_and_prints_words():
    code = "import atexit, sys; from pvminer_fast.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    output = subprocess.check_output([sys.executable, "-c", code, "plan", "--model", "qwen2.5-1.5b"], text=True)
    assert "1,543,714,304 parameters" in output
    assert "numpy" in output.split() and not {"torch", "transformers"} & set(output.split())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "--model"),
        (["--model", "llama-3.1-8"], "`llama-3.1-8b`"),
        (["--model", "llama-3.1-8b", "--gpu", "h100-80"], "`h100-80gb`"),
        (["--model", "llama-3.1-8b", "--gpus", 17], "--gpus-per-node"),
        (["--model", "llama-3.1-8b", "--interconnect", "0"], "--interconnect"),
        (["--model", "llama-3.1-8b", "--workload", "chats"], "`chat`"),
        (["--model", "llama-3.1-8b", "training.epoch=2"], "`epochs`"),
        (["--model", "llama-3.1-8b", "--results", "nowhere"], "nowhere"),
    ],
)
def test_a_mistake_is_named(plan, arguments, named):
    message = plan(*arguments)
    assert message.startswith("error: ") and named in message


def test_a_config_file_that_is_no_decoders_is_refused(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "n_layer": 12}))
    assert "num_hidden_layers" in plan("--model", tmp_path / "config.json")


@pytest.mark.parametrize("key", ["num_key_value_heads", "head_dim"])
def test_an_optional_size_that_is_no_number_is_refused(plan, tiny_qwen, tmp_path, key):
    config = json.loads((tiny_qwen / "config.json").read_text()) | {key: "2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert f"positive `{key}`" in plan("--model", tmp_path / "config.json")


def test_reward_is_planned_with_its_samples_and_needs_whole_weights(plan):
    sft, few, many = (
        plan("--model", "qwen2.5-1.5b", f"objective={objective}", "objective.name=" + name)
        for name, objective in (("sft", "{}"), ("reward", "{samples: 4}"), ("reward", "{samples: 16}"))
    )
    answers = sft["tokens_per_step"] - 3300 - 8 * 50
    assert many["tokens_per_step"] - few["tokens_per_step"] == pytest.approx(12 * answers / 2, rel=0.15)
    assert many["pairs_per_second"] == pytest.approx(8 * 16 / many["step_seconds"])
    assert few["step_seconds"] > 1.5 * sft["step_seconds"] and few["usable_memory_gib"] < sft["usable_memory_gib"]
    large = plan("--model", "llama-3.3-70b", "--gpus", 8, "objective.name=reward")
    assert not large["fits"] and "needs whole weights" in large["advice"][0]
