"""Train for a few steps and, at each, compare the loss and every gradient with `Plain` at the same weights.

On each of several ranks, `compare_all` runs the scenarios in a JSON file and writes their results beside it.
"""

import json
import re
import sys

import peft
import torch
from deepspeed.runtime.zero.utils import is_zero_param

from pvminer_fast.batching.dataset import prepare_examples
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import Config
from pvminer_fast.config.schema import merge
from pvminer_fast.models.source import ModelSource
from pvminer_fast.training import ranks
from pvminer_fast.training.deepspeed_private import shard, whole_size
from pvminer_fast.training.job import trainer_for
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.model import load_model
from tests.support import pairs
from tests.support.plain import Plain, in_nf4, with_lora
from tests.support.plain_reward import PlainReward
from tests.support.tiny import load_whole

BASE = {
    "output_dir": "unused",
    "data": {"train": "unused"},
    "objective": {"threshold": 0.002},  # so that a tiny random model has tokens on both sides of the gate
    "lora": {"rank": 4, "alpha": 6},
    "training": {
        "examples_per_step": 4,
        "max_steps": 3,
        "learning_rate": 3e-3,
        "precision": "fp32",
        "max_grad_norm": 0,
    },
}


def share_held(model):
    """How much of the model's weights this rank has in memory."""
    sharded = [p for p in model.parameters() if is_zero_param(p)]
    whole = sum(p.numel() for p in model.parameters() if not is_zero_param(p))
    return (whole + sum(p.numel() + shard(p).numel() for p in sharded)) / (whole + sum(map(whole_size, sharded)))


def start(settings, on_every_rank=True):
    """Beside the config's keys, `instructions` lists those that the examples take in turn."""
    settings = dict(settings)
    instructions = settings.pop("instructions", [pairs.INSTRUCTION])
    given = [pairs.examples(instructions[at % len(instructions)])[at] for at in range(len(pairs.MESSAGES))]
    config = Config.model_validate(merge(BASE, settings))
    tokenizer = ChatTokenizer(ModelSource.resolve(config.model, quantize=config.quantize))
    source, examples = tokenizer.source, prepare_examples(given, config, tokenizer)
    setup = Setup.resolve(config, source.config, source.adapter_config, nf4=source.in_nf4)
    adapter = setup.adapter.load(source.adapter) if source.adapter else None
    loaded = load_model(source, setup)
    share_loaded = share_held(loaded)
    trainer = trainer_for(setup, tokenizer, examples, examples)(loaded, examples, examples, adapter)
    trainer.share_loaded = share_loaded
    trainer.score_reference()
    if ranks.rank() and not (on_every_rank or config.objective.uses_samples):
        return trainer, None

    model = in_nf4(source.base, setup.device) if source.in_nf4 else load_whole(source.base, dtype=torch.float64)
    if source.adapter:
        model = peft.PeftModel.from_pretrained(model, source.adapter, is_trainable=True)
    elif config.lora:
        model = with_lora(
            model, config.lora.rank, config.lora.alpha, r"(?!.*(vision|visual|projector|router|expert)).*_proj(_\w+)?"
        )
    for name, weight in model.named_parameters():
        weight.requires_grad &= not re.search("vision|visual|projector", name)
    model = model if source.in_nf4 else model.to(setup.device, torch.float64)
    if config.objective.uses_samples:
        return trainer, PlainReward(model, trainer, tokenizer.tokenizer)
    return trainer, Plain(model, examples, config.objective)


def whole(trainer, part):
    tensors = {name: trainer.engine.whole(name, part) for name in trainer.engine.parameters}
    return trainer.setup.adapter.named(tensors["adapter"]) if trainer.setup.adapter else tensors


@torch.no_grad()
def copy_weights(trainer, plain):
    weights = whole(trainer, "weight")
    for name, parameter in plain.trained().items():
        parameter.copy_(weights[name])


def keep_step(trainer):
    """The collective calls of `compare`, for a rank whose verdict would be the first rank's."""
    for step in trainer.steps():
        whole(trainer, "weight"), trainer.step(step), whole(trainer, "exp_avg")
    whole(trainer, "weight"), trainer.validate(), trainer.engine.close()
    return {}


def compare(settings):
    """The largest relative errors seen, and facts that show the scenario tested what it meant to."""
    trainer, plain = start(settings, on_every_rank=False)
    if plain is None:
        return keep_step(trainer)
    result = {"loss": 0.0, "gradient": 0.0, "norm": 0.0, "losses": [], "micro_batches": 0, "gate_shares": []}
    momentum, tokens = {}, []
    for step in trainer.steps():
        copy_weights(trainer, plain)
        figures, wanted = trainer.step(step), plain.backward(step.examples)
        # The gradient that Adam was really given shows in the change of its first moment.
        before, momentum = momentum, whole(trainer, "exp_avg")
        gradients = {name: (value - 0.9 * before.get(name, 0)) / 0.1 for name, value in momentum.items()}
        exact = {name: parameter.grad for name, parameter in plain.trained().items()}
        assert gradients.keys() == exact.keys()
        norm = torch.stack([gradient.norm() for gradient in exact.values()]).norm().item()
        # The floor is for gradients that are 0 in theory, such as that of A while B is 0.
        errors = [(gradients[name] - value).norm() / (value.norm() + 1e-3 * norm) for name, value in exact.items()]
        seen = {"loss": abs(figures["loss"] / wanted - 1), "gradient": max(errors).item()}
        seen["norm"] = abs(figures["grad_norm"] / norm - 1)
        result |= {name: max(result[name], error) for name, error in seen.items()}
        result["losses"].append(figures["loss"])
        result["gate_shares"].append(figures.get("gate/share"))
        result["micro_batches"] = max(result["micro_batches"], figures["micro_batches"])
        one_tree = build_micro_batch(step.examples, trainer.config.objective).edges.tree
        tokens.append(figures["tokens/computed"] / len(one_tree.tokens))
        result["facts"] = plain.check(figures)
    result["tokens"], result["gather_ranks"] = max(tokens), trainer.setup.memory_model.gather_ranks
    result["share_held"] = max(trainer.share_loaded, share_held(trainer.model))
    copy_weights(trainer, plain)
    result["validation"] = plain.validation_error(trainer.validate(), trainer.validation)
    trainer.engine.close()
    return result


def compare_all(path):
    with ranks.process_group():
        results = {name: compare(settings) for name, settings in json.loads(path.read_text()).items()}
        if ranks.rank() == 0:
            path.with_name("results.json").write_text(json.dumps(results))
    sys.exit()
