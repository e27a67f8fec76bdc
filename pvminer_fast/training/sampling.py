"""Sampling inside a job, from the weights as they stand and without a second copy of them."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch

from pvminer_fast.batching.steps import Examples
from pvminer_fast.errors import UserError
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.inference.drafts import Drafter
from pvminer_fast.inference.rows import Request, Row, noise
from pvminer_fast.training.trainer import Trainer


@torch.no_grad()
def sample(
    trainer: Trainer,
    examples: Examples,
    stops: Container[int],
    *,
    samples: int,
    limit: int,
    seed: int,
    temperature: float = 1.0,
    drafter: Drafter | None = None,
) -> list[list[Row]]:
    """Answers to each example's prompt. Every rank calls it between steps, each with examples of its own.

    The storage for keys and values is given back at the end, as the next step needs that memory.
    """
    setup, scorer = trainer.setup, trainer.engine.deepspeed.module
    if setup.shards_weights:
        raise UserError("Sampling needs whole weights on each rank. Set `training.shard_weights: false`.")
    if scorer.lora:
        scorer.lora.bind(trainer.engine.whole("adapter").to(setup.device, setup.dtype))
    requests = []
    for index, example in enumerate(examples):
        prompt = example.instruction, example.rest
        requests.append(
            Request(index, *prompt, [Row(limit, stops, own) for own in noise(seed, prompt, samples, limit)])
        )
    tokens = limit + max((len(example.rest) for example in examples), default=0)
    settings: dict[str, Any] = {"drafter": drafter, "temperature": temperature, "backend": setup.kernels.attention}
    with _whole(trainer) as model:
        for _ in Decoder(model, None, tokens, **settings).decode(requests):
            pass
    return [request.rows for request in requests]


@contextmanager
def _whole(trainer: Trainer) -> Iterator[Any]:
    """The model, or a twin on the same memory if ZeRO-3 holds it: its hooks expect equal passes on every rank."""
    model = trainer.model
    if not trainer.setup.zero_holds_model:
        yield model
        return
    with torch.device("meta"):
        twin = type(model)(model.config).eval()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        twin.load_state_dict(model.state_dict(), assign=True)
        for name, buffer in model.named_buffers():
            owner, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(owner), attribute, buffer)
        yield twin
