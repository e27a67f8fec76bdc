"""Prediction with a model on this machine. torch is imported only when there is something left to predict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompt_record import PromptRecord
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.config import PredictConfig
from pvminer_fast.config.pipeline import VoteRule
from pvminer_fast.files.digests import digest
from pvminer_fast.inference.placement import Placement
from pvminer_fast.inference.replier import Replier
from pvminer_fast.inference.workers import Workers
from pvminer_fast.models.identity import Identity
from pvminer_fast.models.record import vote_rule
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.support import check_supported


class LocalModel:
    """A hub name, a model folder or an adapter folder.

    A prompt that fills the model's context is an error; with `skip_too_long` it gets an empty, cut-off reply. So is
    another kind of prompt than the model was trained with, unless `other_prompt` allows it. `workers` is the
    number of processes that share the messages; `auto` is one for each GPU, where that is possible and pays. With
    `apart`, only workers use the GPUs, so that `close` leaves nothing on them.
    """

    def __init__(
        self,
        model: str,
        settings: PredictConfig | None = None,
        *,
        skip_too_long: bool = False,
        base: str | None = None,
        other_prompt: bool = False,
        workers: int | str = "auto",
        apart: bool = False,
    ) -> None:
        self._name, self._base, self.settings = model, base, settings or PredictConfig()
        self._other_prompt = other_prompt
        self._make_replier = partial(Replier, self.settings, skip_too_long=skip_too_long)
        self._replier, self._placement = self._make_replier(), Placement(workers, self.settings, apart=apart)
        self._workers: Workers | None = None
        self._loaded_base: Path | None = None

    def switch(self, model: str, base: str | None, settings: PredictConfig) -> None:
        """Become another model, or sample otherwise. An adapter on the base that is loaded is merged in place."""
        self._name, self._base = model, base
        self.settings = self._placement.settings = settings
        vars(self).pop("_source", None)

    def close(self) -> None:
        """Give back the memory of whatever is loaded."""
        self._replier.close()
        if self._workers:
            self._workers.close()

    @property
    def constrained(self) -> bool:
        return self.settings.constrained

    @property
    def rule(self) -> VoteRule:
        return vote_rule(self.settings.vote, self._source.record)

    @cached_property
    def _source(self) -> ModelSource:
        source = ModelSource.resolve(self._name, self._base)
        check_supported(source)
        return source

    @property
    def prompt(self) -> PromptRecord:
        return self._source.record.prompt if self._source.record else PromptRecord()

    def check(self, prompter: Prompter, messages: Sequence[Message]) -> None:
        if not self._other_prompt:
            self.prompt.check(prompter, messages)

    def identity(self) -> str:
        return digest(
            Identity.of(self._source).whole,
            self.settings.max_new_tokens,
            self.settings.precision,
            *self.settings.sampling.values(),
        )

    def replies(self, messages: Iterable[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        source, stream = self._source, iter(messages)
        if self._loaded_base not in (None, source.base):
            self.close()  # another base may need other devices
        self._loaded_base = source.base
        if not (self._workers and self._workers.alive):
            environments, stream = self._placement.choose(source, stream)
            if not environments:
                return self._replier.replies(source, stream, prompter, self.settings)
            self._replier.close()
            self._workers = Workers(self._make_replier, environments)
        bare = replace(source)  # without what the source has cached
        return self._workers.replies(bare, stream, prompter, self.settings)
