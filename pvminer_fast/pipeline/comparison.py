"""What `compare` found: each arm's F1 over seeds, and its paired differences from SFT and from the control."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean, stdev
from typing import Self

import numpy as np
from pydantic import BaseModel

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.metrics import interval, resampled_f1, score
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.scores import METRICS, Difference, Evaluation
from pvminer_fast.config.arms import BASELINE, CONTROL
from pvminer_fast.files.records import Record

MEAN, _MACRO = "mean", "macro_"
SUMMARIES = {MEAN: "Mean", "macro_code": "Macro Code", "macro_sub_code": "Macro Sub-code"}


@dataclass
class Trial:
    """One model on one split."""

    evaluation: Evaluation
    resample: Callable[[], np.ndarray]
    groups: int  # that are resampled: patients, or else messages

    @classmethod
    def of(cls, messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook) -> Self:
        groups = len({message.group or message.id for message in messages})
        return cls(score(messages, replies, codebook), partial(resampled_f1, messages, replies, codebook), groups)

    @property
    def merit(self) -> float:
        return self.evaluation.mean_f1

    @property
    def resampled_merit(self) -> np.ndarray:
        return np.nanmean(self.resampled, axis=1)

    @cached_property
    def resampled(self) -> np.ndarray:
        """F1 as [resamples, metrics]. Every model gets the same resamples of the messages."""
        return self.resample()

    def against(self, baseline: "Trial") -> Evaluation:
        gains = {metric: _difference([self], [baseline], metric) for metric in METRICS}
        return self.evaluation.model_copy(update={"against_baseline": gains})

    def figure(self, name: str) -> float | None:
        """A metric's F1, or one of `SUMMARIES`."""
        metric = self.evaluation.metrics.get(name.removeprefix(_MACRO))
        return self.merit if metric is None else metric.macro_f1 if name.startswith(_MACRO) else metric.f1

    def resampled_figure(self, name: str) -> np.ndarray:
        return self.resampled_merit if name == MEAN else self.resampled[:, list(METRICS).index(name)]


class Figure(BaseModel):
    """One arm's F1 under one metric."""

    by_seed: list[float]
    mean: float
    deviation: float | None  # the sample standard deviation over seeds, if there are several
    against: dict[str, Difference]  # of the means, from SFT and the control


class SplitFigures(BaseModel):
    messages: int
    arms: dict[str, dict[str, Figure | None]]  # by arm, then metric; null where a score does not apply
    summaries: dict[str, dict[str, Figure | None]] = {}  # by arm, then one of `SUMMARIES`


class Comparison(Record):
    seeds: list[int]
    splits: dict[str, SplitFigures]

    @classmethod
    def of(cls, trials: Mapping[int, Mapping[str, Mapping[str, Trial]]]) -> Self:
        """`trials` is by seed, then arm, then split."""
        first, splits = next(iter(trials.values())), {}
        for split, trial in first[BASELINE].items():
            by_arm = {arm: [own[arm][split] for own in trials.values()] for arm in first}
            arms, summaries = (
                {arm: {name: _figure(by_arm, arm, name) for name in names} for arm in by_arm}
                for names in (METRICS, SUMMARIES)
            )
            splits[split] = SplitFigures(messages=trial.evaluation.messages, arms=arms, summaries=summaries)
        return cls(seeds=list(trials), splits=splits)


def _f1(trials: Sequence[Trial], metric: str) -> list[float]:
    return [value for trial in trials if (value := trial.figure(metric)) is not None]


def _difference(ours: Sequence[Trial], theirs: Sequence[Trial], metric: str) -> Difference | None:
    """Of the means over seeds. None where the score does not apply, and for macro F1, which is not resampled."""

    def resampled(trials: Sequence[Trial]) -> np.ndarray:
        return np.mean([trial.resampled_figure(metric) for trial in trials], axis=0)

    if metric.startswith(_MACRO) or not (own := _f1(ours, metric)):
        return None
    return Difference(
        f1=fmean(own) - fmean(_f1(theirs, metric)), interval=interval(resampled(ours) - resampled(theirs))
    )


def _figure(by_arm: Mapping[str, Sequence[Trial]], arm: str, metric: str) -> Figure | None:
    if not (own := _f1(by_arm[arm], metric)):
        return None
    others = [other for other in (BASELINE, CONTROL) if other in by_arm and arm not in (BASELINE, other)]
    against = {other: found for other in others if (found := _difference(by_arm[arm], by_arm[other], metric))}
    return Figure(by_seed=own, mean=fmean(own), deviation=stdev(own) if len(own) > 1 else None, against=against)
