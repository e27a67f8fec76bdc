"""A whole bf16 step at real widths, against separate sequences in fp32 and in PyTorch's own bf16."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from pvminer_fast.config import Config
from pvminer_fast.models.named import NAMED_MODELS
from pvminer_fast.planning.workloads import WORKLOADS, make_examples
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.model import random_model
from pvminer_fast.training.trainer import Trainer
from tests.support import lockstep
from tests.support.plain import Plain, with_lora

SMALL = "qwen2.5-1.5b"


@pytest.mark.parametrize(("name", "lora", "training"), [
    (SMALL, {}, {}), (SMALL, {}, {"shard_weights": True, "recompute": True}), (SMALL, {}, {"offload": "all"}),
    (SMALL, None, {}), ("medgemma-4b", {}, {}), ("phi-4-mini", {}, {}), ("qwen3.5-9b", {}, {}), ("gemma-4-31b", {}, {}),
], ids=str)  # fmt: skip
def test_gradient_error_is_at_most_three_times_pytorchs(gpu, one_rank, name, lora, training, record_property):
    whole = NAMED_MODELS[name]
    shape = replace(whole, layers=2, vocabulary=20_011, pattern=whole.pattern[-2:], wrapped_in=None)
    examples = make_examples(WORKLOADS["pv-miner"], shape.vocabulary, 3)
    settings = {"max_steps": 1, "max_grad_norm": 0, "precision": "bf16"} | training
    config = Config(model="random", output_dir="unused", data={"train": "unused"}, lora=lora, training=settings)
    model_config = AutoConfig.for_model(**shape.to_config(), pad_token_id=None)
    setup = Setup.resolve(config, model_config)
    model = random_model(model_config, replace(setup, memory_model=replace(setup.memory_model, shard_weights=False)))
    copies = {dtype: copy.deepcopy(model) for dtype in (torch.float32, torch.bfloat16)}
    copies[torch.float32].float()
    adapter = setup.adapter and (torch.randn(setup.adapter.size) * 0.01).bfloat16().float()
    trainer = Trainer(setup, model, examples, adapter=adapter)
    trainer.score_reference()

    gradients = {}
    for dtype, other in copies.items():
        other = with_lora(other, 16, 32, "all-linear") if setup.adapter else other
        plain = Plain(other, examples, config.objective)
        lockstep.copy_weights(trainer, plain)
        plain.frozen.load_state_dict(other.state_dict())
        plain.backward(examples)
        gradients[dtype] = {name: parameter.grad.float() for name, parameter in plain.trained().items()}
    [_] = map(trainer.step, trainer.steps())
    ours = {name: moment * 10 for name, moment in lockstep.whole(trainer, "exp_avg").items()}
    trainer.engine.close()

    exact, own = gradients[torch.float32], gradients[torch.bfloat16]
    ratios = {name: ((ours[name] - exact[name]).norm() / (own[name] - exact[name]).norm()).item() for name in exact}
    record_property("error_over_bound", max(ratios.values()) / 3)
    assert max(ratios.values()) <= 3, ratios
