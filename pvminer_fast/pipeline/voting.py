"""A vote in `run` and `compare`: samples of one model, and the rule that does best with them on validation."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pvminer_fast.annotations.predictions import stored_replies
from pvminer_fast.config.pipeline import AGREEMENT, VoteRule
from pvminer_fast.inference.votes import vote_again
from pvminer_fast.pipeline.comparison import Trial
from pvminer_fast.pipeline.results import VOTED
from pvminer_fast.pipeline.stages import Stages

_SHARES = (0.25, 0.375, 0.5, 0.625)


class Vote(NamedTuple):
    rule: VoteRule
    merits: dict[VoteRule, float]  # of each rule that was tried, on validation
    trials: dict[str, Trial]  # by split


def voted(name: str) -> str:
    return name + VOTED


def choose_vote(stages: Stages, name: str, model: Path, splits: Iterable[str]) -> Vote:
    """The file of validation samples keeps the config's rule, as every rule is tried on them."""
    settings, codebook = stages.config.predict, stages.prompter.codebook
    drawn = stored_replies(stages.predict(voted(name), model, "validation", settings))
    rules: list[VoteRule] = [AGREEMENT, *_SHARES] if settings.vote == "auto" else [settings.vote]
    messages, texts = stages.splits["validation"], [message.text for message in stages.splits["validation"]]
    tried = {
        rule: Trial.of(
            messages, [vote_again(*each, codebook, rule) for each in zip(drawn, texts, strict=True)], codebook
        )
        for rule in rules
    }
    rule = max(tried, key=lambda rule: tried[rule].merit)
    trials = {"validation": tried[rule]}
    if "test" in splits:
        path = stages.predict(voted(name), model, "test", settings.model_copy(update={"vote": rule}))
        trials["test"] = stages.trial("test", path)
    return Vote(rule, {rule: trial.merit for rule, trial in tried.items()}, trials)
