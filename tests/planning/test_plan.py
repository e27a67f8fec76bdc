"""`pvminer-fast plan` as users call it."""

import json
import subprocess
import sys

import pytest

from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import load_config
from pvminer_fast.costs.saving import ample_arranger, token_saving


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


def test_gpus_that_split_the_instruction_each_have_their_share_of_one_tree(plan):
    answer = plan("--model", "llama-3.1-8b", "--gpus", 8, "training.examples_per_step=8")
    one = answer["scaling"][0]
    assert (one["instruction_gpus"], answer["instruction_gpus"], answer["bound"]) == (0, 8, "gpu")
    assert 8 * answer["tokens_per_step"] == pytest.approx(one["tokens_per_step"], rel=0.1)
    assert 4 < answer["pairs_per_second"] / one["pairs_per_second"] < 8
    eager = plan("--model", "qwen2.5-1.5b", "--gpus", 4, "training.examples_per_step=8", "training.cuda_graphs=false")
    assert eager["bound"] == "host" and any("Python" in line for line in eager["advice"])


def test_the_whole_method_has_both_stages_and_its_predictions(plan):
    def method(*arguments):
        return plan("--model", "llama-3.1-8b", *arguments)["method"]

    usual, sft = plan("--model", "llama-3.1-8b"), plan("--model", "llama-3.1-8b", "objective.name=sft")
    assert usual["method"]["sft_hours"] == pytest.approx(sft["hours"], rel=0.02)  # from other sampled steps
    assert usual["method"]["second_stage_hours"] == usual["hours"]
    greedy = method("predict.samples=null")["prediction_hours"]
    messages = 1100 * (2 * 3 * 0.1 + 2 * 0.1)  # three adapters of each stage on validation, and two models on test
    tokens = messages * (50 + 140) + 8 * 3300  # each of the eight predictions reads the instruction
    assert 1 < greedy * 3600 / (tokens * 2 * 7.5e9 / 989e12) < 6
    assert (
        usual["method"]["prediction_hours"] > greedy > method("predict.samples=null", "--gpus", 8)["prediction_hours"]
    )
    assert method("--workload", "chat") is None
    split = plan("--model", "llama-3.3-70b", "--gpu", "l40s", "--gpus", 16, "--gpus-per-node", 2)
    assert split["fits"] and not split["method"]["fits"] and any("`run` would not" in line for line in split["advice"])


def test_where_each_gpu_pays_for_the_instruction_more_stop_helping(plan):
    fixed = plan("--model", "llama-3.1-8b", "--gpus", 4, "training={examples_per_step: 8, share_instruction: false}")
    assert all(row["tokens_per_step"] > 3300 for row in fixed["scaling"])
    assert fixed["scaling"][-1]["pairs_per_second"] < 2.5 * fixed["scaling"][0]["pairs_per_second"]
    assert any("will not help" in line and "instruction" in line for line in fixed["advice"])
    chat = plan("--model", "llama-3.1-8b", "--workload", "chat")
    assert not any("will not help" in line for line in chat["advice"])


def test_a_slow_network_matters_only_between_nodes(plan):
    whole_cluster = "deepspeed.zero_optimization.zero_hpz_partition_size=1"
    fast, slow = (
        plan("--model", "llama-3.3-70b", "--gpus", 8, "--interconnect", rate, whole_cluster)
        for rate in (400, "ethernet-25")
    )
    assert fast["step_seconds"] == slow["step_seconds"]
    assert slow["scaling"][-1]["step_seconds"] > 5 * fast["scaling"][-1]["step_seconds"]
    assert any("communication" in line for line in slow["advice"])
    default = plan("--model", "llama-3.3-70b", "--gpus", 16, "--interconnect", "ethernet-25")
    assert default["gather_gpus"] == 8 and default["step_seconds"] < slow["scaling"][4]["step_seconds"] / 5


def test_a_users_data_gives_the_tokens_that_training_would_compute(plan, user_config):
    config = load_config(user_config)
    tokenizer = ChatTokenizer.load(config.model)
    examples = load_examples(config.data.train, config, tokenizer)
    answer = plan("--config", user_config, "--gpus", 2, "training.share_instruction=true")
    assert (answer["examples"], answer["examples_per_step"]) == (len(examples), 8)
    saving = token_saving(examples, config, ample_arranger(config, tokenizer.source, 2))
    assert answer["token_saving"] == pytest.approx(saving.ratio, rel=0.05)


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


@pytest.mark.parametrize(
    ("model", "gpu"), [("llama-3.3-70b", "h100"), ("llama-3.1-8b", "l4"), ("medgemma-27b", "a100-40gb")]
)
def test_in_nf4_a_large_model_fits_one_gpu(plan, model, gpu):
    answer = plan("--model", model, "--gpu", gpu, "quantize=nf4")
    assert answer["fits"] and answer["method"]["fits"] and not answer["scaling"][3]["sharded"]
    assert 0.51 < answer["memory_gib"]["weights"] * 2**30 / answer["parameters"] < 0.75
