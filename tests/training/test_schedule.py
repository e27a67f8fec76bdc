"""Warm-up and weight decay, by value."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.steps import step_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.training import train
from tests.support.jobs import lines, weights
from tests.support.plain import Plain

pytestmark = pytest.mark.usefixtures("one_rank")
RATES = {  # of six steps that peak at 0.006, by `warmup_ratio`
    0: [0.006, 0.005, 0.004, 0.003, 0.002, 0.001],
    0.1: [0.003, 0.006, 0.0048, 0.0036, 0.0024, 0.0012],
    0.5: [0.0015, 0.003, 0.0045, 0.006, 0.004, 0.002],
    1: [0.006 * sevenths / 7 for sevenths in (1, 2, 3, 4, 5, 6)],
}


@pytest.mark.parametrize("ratio", RATES)
def test_the_learning_rates_of_a_job(job, ratio):
    train(config := job(objective={"name": "sft"}, training={"learning_rate": 0.006, "warmup_ratio": ratio}))
    assert [line["learning_rate"] for line in lines(config)] == pytest.approx(RATES[ratio], rel=1e-12)


@pytest.mark.parametrize("lora", [{}, None])
def test_the_trained_weights_are_those_of_adamw_with_warm_up_and_decay(job, tiny_llama, tiny_qwen, sft_adapter, lora):
    training = {"learning_rate": 0.006, "warmup_ratio": 0.5, "weight_decay": 0.7}
    start = tiny_llama if lora is None else sft_adapter
    train(config := job(model=str(start), lora=lora, objective={"name": "dpo"}, training=training))

    model = AutoModelForCausalLM.from_pretrained(tiny_llama if lora is None else tiny_qwen)
    model = model if lora is None else peft.PeftModel.from_pretrained(model, sft_adapter, is_trainable=True)
    examples = load_examples(config.data.train, config, ChatTokenizer.load(config.model))
    plain = Plain(model.double(), examples, config.objective)
    before = {name: value.detach().clone() for name, value in plain.trained().items()}
    optimizer = torch.optim.AdamW(plain.trained().values(), weight_decay=0.7)
    for rate, step in zip(RATES[0.5], step_examples(examples, config), strict=True):
        plain.backward(step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    trained = weights(config)
    assert trained.keys() == before.keys()
    for name, wanted in plain.trained().items():  # the decay alone is 1.5% of a weight
        assert (trained[name] - wanted).norm() < 2e-3 * (wanted - before[name]).norm(), name
