"""The paper's protocol and the strict one, with bootstrap intervals. docs/evaluation.md defines each figure."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import match, spans_overlap
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.tables import FORMAT_VERSION
from pvminer_fast.annotations.triples import Output, Triple, parse_output

METRICS = {"code": "Code", "sub_code": "Sub-code", "span": "Span", "triple": "Triple"}
RESAMPLES = 2000

Tallies = NDArray[np.float64]  # the last axis is (right, predicted, gold)


class Score(BaseModel):
    precision: float
    recall: float
    f1: float
    gold: int
    predicted: int


class Metric(Score):
    interval: tuple[float, float]  # 95%, of f1
    macro_f1: float | None = None
    per_class: dict[str, Score] | None = None


class Difference(BaseModel):
    """F1 less the baseline's F1, with a 95% interval from resampling the same messages for both."""

    f1: float
    interval: tuple[float, float]


class Rates(BaseModel):
    """Shares of replies (JSON, cut-off) or of predicted triples (labels, Spans). Null where there are none."""

    valid_json: float | None
    valid_labels: float | None
    verbatim_spans: float | None
    cut_off: float | None


class Evaluation(BaseModel):
    format_version: int = FORMAT_VERSION
    messages: int
    gold_outside_codebook: int  # triples
    code: Metric
    sub_code: Metric
    span: Metric
    triple: Metric
    rates: Rates
    confidence_auroc: float | None = None  # null without both right and wrong triples that have a confidence
    against_baseline: dict[str, Difference] | None = None

    @property
    def metrics(self) -> dict[str, Metric]:
        return {name: getattr(self, name) for name in METRICS}


def score(
    messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook, baseline: Sequence[Reply] | None = None
) -> Evaluation:
    """Score the replies to `messages`, and compare them with a baseline's replies to the same messages."""
    outputs = [parse_output(reply.output) for reply in replies]
    tallies, classes = _tally(messages, outputs, codebook)
    resampled = _resampled_f1(tallies, messages)
    metrics: dict[str, Any] = {}
    for index, name in enumerate(METRICS):
        metrics[name] = _score(tallies[:, index].sum(0)).model_dump() | {"interval": interval(resampled[:, index])}
        if name in classes:
            per_class = {label: _score(tally) for label, tally in classes[name].items() if tally.any()}
            metrics[name] |= {"per_class": per_class, "macro_f1": _mean([one.f1 for one in per_class.values()])}
    outside = sum(not codebook.allows(triple, one.direction) for one in messages for triple in one.triples)
    rates = _rates(messages, replies, outputs, codebook)
    evaluation = Evaluation(messages=len(messages), gold_outside_codebook=outside, rates=rates, **metrics)
    evaluation.confidence_auroc = _confidence_auroc(messages, replies, outputs)
    if baseline is not None:
        other, _ = _tally(messages, [parse_output(reply.output) for reply in baseline], codebook)
        gains, spread = _f1(tallies.sum(0)) - _f1(other.sum(0)), resampled - _resampled_f1(other, messages)
        evaluation.against_baseline = {
            name: Difference(f1=gains[index], interval=interval(spread[:, index])) for index, name in enumerate(METRICS)
        }
    return evaluation


def resampled_f1(messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook) -> Tallies:
    """F1 as [RESAMPLES, METRICS]. Every system gets the same draws, so differences between systems are paired."""
    tallies, _ = _tally(messages, [parse_output(reply.output) for reply in replies], codebook)
    return _resampled_f1(tallies, messages)


def _tally(
    messages: Sequence[Message], outputs: Sequence[Output], codebook: Codebook
) -> tuple[Tallies, dict[str, dict[str, Tallies]]]:
    """Tallies for each message and metric, and for each Code and Sub-code over all messages."""
    classes = {
        "code": {label: np.zeros(3) for label in codebook.codes},
        "sub_code": {label: np.zeros(3) for label in codebook.sub_codes},
    }
    tallies = np.zeros((len(messages), len(METRICS), 3))
    for row, message, output in zip(tallies, messages, outputs, strict=True):
        gold, predicted = message.triples, output.triples
        for field, known in enumerate(classes.values()):
            wanted, given = ({triple[field] for triple in side} & known.keys() for side in (gold, predicted))
            row[field] = _compare(wanted, given)
            for label in wanted | given:
                known[label] += _compare(wanted & {label}, given & {label})
        with_span = [triple for triple in predicted if triple.span.strip()]
        row[2] = len(match(gold, with_span, spans_overlap)), len(with_span), len(gold)
        row[3] = _compare(set(gold), set(predicted))
    return tallies, classes


def _compare(gold: Set[str | Triple], predicted: Set[str | Triple]) -> tuple[int, int, int]:
    return len(gold & predicted), len(predicted), len(gold)


def _f1(tallies: Tallies) -> Tallies:
    return 2 * tallies[..., 0] / np.maximum(1, tallies[..., 1] + tallies[..., 2])


def _score(tally: Tallies) -> Score:
    right, predicted, gold = map(int, tally)
    precision, recall = right / max(1, predicted), right / max(1, gold)
    return Score(precision=precision, recall=recall, f1=float(_f1(tally)), gold=gold, predicted=predicted)


def _resampled_f1(tallies: Tallies, messages: Sequence[Message]) -> Tallies:
    """F1 of each resample and metric. A group's messages are drawn together; every system gets the same draws."""
    _, group_of = np.unique(np.array([one.group or one.id for one in messages], object), return_inverse=True)
    groups = np.zeros((group_of.max() + 1, tallies[0].size))
    np.add.at(groups, group_of, tallies.reshape(len(messages), -1))
    rng, count = np.random.default_rng(0), len(groups)
    sums = [np.bincount(rng.integers(count, size=count), minlength=count) @ groups for _ in range(RESAMPLES)]
    return _f1(np.reshape(sums, (RESAMPLES, len(METRICS), 3)))


def interval(values: Tallies) -> tuple[float, float]:
    """The middle 95% of resampled values."""
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _confidence_auroc(messages: Sequence[Message], replies: Sequence[Reply], outputs: Sequence[Output]) -> float | None:
    """The chance that a right triple has a higher confidence than a wrong one. A tie counts half."""
    right: list[float] = []
    wrong: list[float] = []
    for message, reply, output in zip(messages, replies, outputs, strict=True):
        for triple in reply.confidences.keys() & output.triples:
            (right if triple in message.triples else wrong).append(reply.confidences[triple])
    if not right or not wrong:
        return None
    wrong.sort()
    below, not_above = np.searchsorted(wrong, right, "left"), np.searchsorted(wrong, right, "right")
    return float(np.mean(below + not_above) / (2 * len(wrong)))


def _rates(
    messages: Sequence[Message], replies: Sequence[Reply], outputs: Sequence[Output], codebook: Codebook
) -> Rates:
    given = [(message, triple) for message, output in zip(messages, outputs, strict=True) for triple in output.triples]
    return Rates(
        valid_json=_mean([output.valid_json for output in outputs]),
        valid_labels=_mean([codebook.allows(triple, message.direction) for message, triple in given]),
        verbatim_spans=_mean([message.contains(triple.span) for message, triple in given]),
        cut_off=_mean([reply.cut_off for reply in replies]),
    )
