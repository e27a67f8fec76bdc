"""Parameters, FLOPs and workloads, against transformers, PEFT, PyTorch's counter and brute force."""

import numpy as np
import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.costs.work import Work, pairwise_work
from pvminer_fast.models.named import MODELS
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning.workloads import WORKLOADS, Workload, make_examples

PUBLISHED = {
    "qwen2.5-1.5b": 1_543_714_304,
    "llama-3.2-3b": 3_212_749_824,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.3-70b": 70_553_706_496,
}


def build(shape, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape.to_config()), **settings)


def with_lora(model, rank):
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameters_are_the_published_ones_and_those_that_the_libraries_build(name):
    shape = MODELS[name]
    with torch.device("meta"):
        model = build(shape)
        assert shape.parameters == model.num_parameters() == PUBLISHED[name]
        assert ModelShape.from_config(model.config.to_dict()) == shape
        assert shape.lora_parameters(16) == with_lora(model, 16).get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("rank", [None, 4])
def test_flops_are_what_pytorch_counts(rank):
    shape, tokens = ModelShape(3, 32, 80, 4, 2, 16, 100, tied=False, qkv_bias=False), 24
    model = build(shape, attn_implementation="eager")
    model = with_lora(model, rank) if rank else model
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.randn(1, tokens, shape.hidden, requires_grad=True)).logits.sum().backward()
    # Eager attention computes the masked half too, and the rotary angles are one small product more.
    expected = Work(tokens, tokens**2, tokens).flops(shape, rank)
    assert counter.get_total_flops() == pytest.approx(expected, abs=tokens * shape.head_size)


def test_a_trees_work_is_that_of_its_distinct_prefixes():
    examples = make_examples(Workload(instruction=300, message=4, examples=3), vocabulary=50, count=3)
    sides = [(each.prompt.tolist(), answer.ids.tolist()) for each in examples for answer in each.answers]
    prefixes = {tuple((prompt + answer)[:end]) for prompt, answer in sides for end in range(1, len(prompt + answer))}
    edges = {tuple(prompt + answer[: end + 1]) for prompt, answer in sides for end in range(len(answer))}
    work = Work.of_tree(build_micro_batch(examples, ObjectiveConfig(name="dpo")).edges)
    unread = prefixes - {edge[:-1] for edge in edges}
    assert work == Work(len(prefixes), sum(map(len, prefixes)), len(edges), len(unread), sum(map(len, unread)))


@pytest.mark.parametrize(
    ("name", "pairs", "pairwise", "tree"),
    [("pv-miner", 24, 167_424, 6_825), ("short", 96, 36_096, 13_696), ("chat", 16, 16_000, 12_800)],
)
def test_workloads_have_the_stated_sizes_and_vary(name, pairs, pairwise, tree):
    size, steps = WORKLOADS[name].examples, 20
    examples = make_examples(WORKLOADS[name], 128_256, steps * size)
    batches = [examples[at : at + size] for at in range(0, len(examples), size)]
    tokens = [len(build_micro_batch(batch, ObjectiveConfig(name="dpo")).edges.tree.tokens) for batch in batches]
    assert sum(len(each.answers) - 1 for each in batches[0]) == WORKLOADS[name].pairs == pairs
    assert pairwise_work(examples).tokens / steps == pytest.approx(pairwise, rel=0.05)
    assert np.mean(tokens) == pytest.approx(tree, rel=0.05)
    assert len(set(tokens)) > steps / 2
    [again] = make_examples(WORKLOADS[name], 128_256, 1)
    assert np.array_equal(again.answers[-1].ids, examples[0].answers[-1].ids)
