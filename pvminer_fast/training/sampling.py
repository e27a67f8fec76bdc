"""Sampling inside a job, from the weights as they stand and without a second copy of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import deepspeed
import torch

from pvminer_fast.batching.dataset import token_limit
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import ChatTokenizer, TokenizedExample
from pvminer_fast.config.sections import NEEDS_WHOLE_WEIGHTS
from pvminer_fast.errors import UserError
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.inference.drafts import LESSONS, Drafter
from pvminer_fast.inference.rows import Request, Row, noise
from pvminer_fast.inference.schedule import pages_for
from pvminer_fast.inference.sizing import SIZES, Capacity, states_for, storage_bytes
from pvminer_fast.models.memory import SAMPLING_SHARE
from pvminer_fast.models.weights import with_fixed_rope
from pvminer_fast.training import ranks
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.trainer import Trainer

SPARE_TOKENS = 64  # a sample is cut off at twice its gold answer's length, and so many more


class Sampler:
    """Draws answers to the prompts of these examples. Its `setup` leaves out the memory that it keeps."""

    def __init__(self, setup: Setup, tokenizer: ChatTokenizer, examples: Examples, validation: Examples) -> None:
        if setup.shards_weights:
            raise UserError(NEEDS_WHOLE_WEIGHTS)
        config, samples = setup.config, setup.config.objective.samples
        self._stops, self._context = frozenset(tokenizer.stop_ids), token_limit(config, tokenizer.source)
        # It learns nothing later: drafts shape the passes, and so the rounding, which resuming must repeat.
        self._drafter = Drafter((one.answers[0] for one in examples[:LESSONS]), tokenizer.pieces, lessons=0)
        examples, messages = [*examples, *validation], -(-config.training.examples_per_step // ranks.count())
        self._rows = max(samples, min(messages * samples, SIZES[setup.device.type].rows))
        needs = sorted(pages_for(len(one.rest)) + samples * pages_for(self._limit(one) + 1) for one in examples)
        shape = setup.memory_model.shape
        size = partial(storage_bytes, shape, setup.dtype.itemsize)
        room = int(SAMPLING_SHARE * setup.free_memory / max(1, size(Capacity(1))))
        pages = (
            1
            + pages_for(max(len(one.instruction) for one in examples))
            + max(needs[-1], min(sum(needs[-messages:]), room))
        )
        rows = min(self._rows, int(SAMPLING_SHARE * setup.free_memory / max(1, size(Capacity(0, 1)))))
        self._capacity = Capacity(pages, states_for(shape, max(samples, rows)))
        self.setup = replace(setup, free_memory=setup.free_memory - size(self._capacity))
        self._decoder: Decoder | None = None
        self._adapter = torch.empty(setup.adapter.size if setup.adapter else 0, dtype=setup.dtype, device=setup.device)

    def _limit(self, example: TokenizedExample) -> int:
        return min(2 * len(example.answers[0].ids) + SPARE_TOKENS, self._context - example.prompt_length)

    @torch.no_grad()
    def __call__(self, trainer: Trainer, examples: Examples, samples: int, seed: int) -> list[list[Row]]:
        """Every rank calls it between steps, each with examples of its own."""
        setup, lora = self.setup, trainer.engine.deepspeed.module.lora
        if lora:
            lora.bind(self._adapter.copy_(trainer.engine.whole("adapter")), in_place=True)
        requests = []
        for index, example in enumerate(examples):
            prompt, limit = (example.instruction, example.rest), self._limit(example)
            rows = [Row(limit, self._stops, own) for own in noise(seed, prompt, samples, limit)]
            requests.append(Request(index, *prompt, rows))
        with _whole(trainer) as model:
            decoder = self._decoder or Decoder(
                model, self._rows, capacity=self._capacity, drafter=self._drafter, backend=setup.kernels.attention
            )
            for _ in decoder.decode(requests):
                pass
        self._decoder = decoder if lora else None  # with its CUDA graphs, where the weights stay in one place
        return [request.rows for request in requests]


@contextmanager
def _whole(trainer: Trainer) -> Iterator[Any]:
    """The model, or a twin on the same memory if ZeRO-3 holds it: its hooks expect equal passes on every rank."""
    model = trainer.model
    if not trainer.setup.zero_holds_model:
        yield model
        return
    with torch.device("meta"):
        twin = with_fixed_rope(type(model)(model.config).eval())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        twin.load_state_dict(model.state_dict(), assign=True)
        for name, buffer in model.named_buffers():
            owner, _, attribute = name.rpartition(".")
            setattr(twin.get_submodule(owner), attribute, buffer)
        yield twin
