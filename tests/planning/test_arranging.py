"""What `auto` chooses on each kind of hardware."""

import math

import pytest

from pvminer_fast.config import load_config
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.costs.hardware import GIB, GPU_ALIASES, GPUS, known_gpu
from pvminer_fast.costs.saving import token_saving
from pvminer_fast.models.memory import Batch, MemoryModel
from pvminer_fast.models.named import MODELS
from pvminer_fast.planning.workloads import WORKLOADS, make_examples


def arranger(model, gpu, ranks, per_node=8, *overrides):
    config, kind = load_config("demo", ["training.examples_per_step=8", *overrides]), GPUS[GPU_ALIASES[gpu]]
    memory, per_node = (kind.memory_gib - 1.5) * GIB, min(ranks, per_node)
    placed = MemoryModel(MODELS[model], 16, ranks).placed(config, memory, per_node)
    return Arranger(config.training, placed, memory, kind, per_node)


def step(count=8, workload="pv-miner"):
    return make_examples(WORKLOADS[workload], 1000, count)


@pytest.mark.parametrize(("ranks", "budget"), [(1, "auto"), (8, "auto"), (1, 4000), (4, 1)])
def test_eight_messages_under_a_long_instruction_save_twenty_fold_however_they_are_spread(ranks, budget):
    def ratio(shared):
        settings = "examples_per_step=8", f"tokens_per_micro_batch={budget}", f"share_instruction={shared}"
        config = load_config("demo", [f"training.{setting}" for setting in settings])
        model = MemoryModel(MODELS["llama-3.1-8b"], 16, ranks)
        return token_saving(step(24), config, Arranger(config.training, model, math.inf)).ratio

    assert ratio("auto") >= 20
    assert (ratio("false") < 8) == ((ranks, budget) != (1, "auto"))


@pytest.mark.parametrize(("model", "gpu", "ranks", "per_node", "team"), [
    ("llama-3.1-8b", "h100", 1, 1, 0), ("llama-3.1-8b", "h100", 8, 8, 8), ("llama-3.1-8b", "l40s", 4, 4, 4),
    ("llama-3.1-8b", "h100", 16, 8, 8),  # a network that may be slow is left out
    ("qwen2.5-1.5b", "h100", 4, 1, 0),
])  # fmt: skip
def test_the_instruction_is_split_where_the_links_make_it_pay(model, gpu, ranks, per_node, team):
    sharing = arranger(model, gpu, ranks, per_node)(step()).sharing
    assert (sharing.team if sharing else 0) == team


def test_a_few_common_tokens_are_not_worth_sharing_unless_it_is_asked_for():
    examples = step(64, "chat")
    assert not arranger("llama-3.1-8b", "h100", 8)(examples).sharing
    assert arranger("llama-3.1-8b", "h100", 16, 8, "training.share_instruction=true")(step()).sharing.team == 16


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("gpu", ["rtx4090", "h100"])
@pytest.mark.parametrize("count", [8, 200])
def test_every_pass_fits_with_the_layers_that_it_recomputes(model, gpu, count):
    chooser = arranger(model, gpu, 32 if model == "llama-3.3-70b" else 2)
    spread, memory = chooser(step(count)), chooser.model
    for tokens in spread.at_once.max(1).tolist():
        layers = chooser.recomputed_layers(tokens, spread.shared, spread.held)
        assert (
            memory.peak(Batch.worst(tokens), layers, memory.shared_keys(spread.shared, spread.held))
            <= 0.9 * chooser.memory
        )


@pytest.mark.parametrize(("gpu", "ranks", "override", "group"), [
    ("h100", 16, "seed=0", 8), ("h100", 8, "seed=0", 0), ("l40s", 16, "seed=0", 0),
    ("h100", 16, "training.offload=all", 0), ("h100", 16, "training.recompute=false", 0),
    ("h100", 16, "deepspeed.zero_optimization.zero_hpz_partition_size=1", 0),
    ("h100", 16, "deepspeed.zero_optimization.zero_hpz_partition_size=4", 4),
])  # fmt: skip
def test_across_nodes_each_keeps_a_copy_of_the_weights_if_it_fits(gpu, ranks, override, group):
    assert arranger("llama-3.3-70b", gpu, ranks, 4 if gpu == "l40s" else 8, override).model.gather_ranks == group


@pytest.mark.parametrize(("device", "name"), [
    ("NVIDIA L4", "l4-24gb"), ("NVIDIA L40S", "l40s-48gb"), ("NVIDIA A10", "a10-24gb"), ("NVIDIA B200", "b200-180gb"),
    ("NVIDIA A100-SXM4-80GB", "a100-80gb"), ("NVIDIA GeForce RTX 4090", "rtx4090-24gb"), ("NVIDIA GB200", None),
])  # fmt: skip
def test_a_gpu_is_known_by_whole_words(device, name):
    assert known_gpu(device) == GPUS.get(name)
