"""The paper's protocol and the strict one, with bootstrap intervals. docs/evaluation.md defines each figure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import all_comparable, comparable, is_verbatim
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.scores import METRICS, Difference, Evaluation, Rates, Score
from pvminer_fast.annotations.sections import LONG, side_by_side
from pvminer_fast.annotations.tallies import Tallies, compare, f1, labels, limits, tally
from pvminer_fast.annotations.triples import Output, parse_output, serialise

RESAMPLES = 2000


def score(
    messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook, baseline: Sequence[Reply] | None = None
) -> Evaluation:
    """Score the replies to `messages`, and compare them with a baseline's replies to the same messages."""
    count, baseline = len(messages), None if baseline is None else in_sections(messages, baseline)[1]
    messages, replies = in_sections(messages, replies)
    messages, outputs = _comparable_gold(messages, codebook), _read(replies, codebook)
    tallies, classes = _tally(messages, outputs, codebook)
    resampled, (left_out, notes) = _resampled_f1(tallies, messages), _limits(messages, codebook)
    metrics: dict[str, Any] = {}
    for index, name in enumerate(METRICS):
        total = as_score(tallies[:, index].sum(0))
        metrics[name] = {"gold": total.gold, "predicted": total.predicted, "note": notes.get(name)}
        if name in left_out:
            continue
        metrics[name] |= total.model_dump() | {"interval": interval(resampled[:, index])}
        if name in classes:
            per_class = {label: as_score(own) for label, own in classes[name].items() if own.any()}
            metrics[name] |= {"per_class": per_class, "macro_f1": _mean([one.f1 for one in per_class.values()])}
    outside = sum(not codebook.allows(triple, one.direction) for one in messages for triple in one.triples)
    rates = _rates(messages, replies, outputs, codebook)
    evaluation = Evaluation(messages=count, gold_outside_codebook=outside, rates=rates, **metrics)
    evaluation.confidence_auroc = _confidence_auroc(_judged(messages, replies, outputs, codebook))
    if baseline is not None:
        other, _ = _tally(messages, _read(baseline, codebook), codebook)
        gains, spread = f1(tallies.sum(0)) - f1(other.sum(0)), resampled - _resampled_f1(other, messages)
        evaluation.against_baseline = {
            name: None if name in left_out else Difference(f1=gains[index], interval=interval(spread[:, index]))
            for index, name in enumerate(METRICS)
        }
    return evaluation


def resampled_f1(messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook) -> Tallies:
    """F1 as [RESAMPLES, METRICS], NaN where a score does not apply. Every system gets the same draws."""
    messages, replies = in_sections(messages, replies)
    tallies, _ = _tally(_comparable_gold(messages, codebook), _read(replies, codebook), codebook)
    left_out, _ = _limits(messages, codebook)
    return np.where([name in left_out for name in METRICS], np.nan, _resampled_f1(tallies, messages))


def in_sections(messages: Sequence[Message], replies: Sequence[Reply]) -> tuple[list[Message], list[Reply]]:
    """With each very long document as several messages of one id."""
    parts: list[tuple[Message, Reply]] = []
    for message, reply in zip(messages, replies, strict=True):
        if len(message.text) <= LONG:
            parts.append((message, reply))
            continue
        for gold, given in side_by_side(message.text, message.marks, reply.marks):
            confidences = {triple: reply.confidences[triple] for triple in given if triple in reply.confidences}
            parts.append(
                (replace(message, triples=gold, starts=()), Reply(serialise(given), reply.cut_off, confidences))
            )
    return [message for message, _ in parts], [reply for _, reply in parts]


def _comparable_gold(messages: Sequence[Message], codebook: Codebook) -> list[Message]:
    return [replace(message, triples=all_comparable(message.triples, codebook)) for message in messages]


def _read(replies: Sequence[Reply], codebook: Codebook) -> list[Output]:
    outputs = (parse_output(reply.output) for reply in replies)
    return [Output(all_comparable(triples, codebook), valid_json) for triples, valid_json in outputs]


def _limits(messages: Sequence[Message], codebook: Codebook) -> tuple[set[str], dict[str, str]]:
    """Only the gold decides, so all systems have the same."""
    return limits([triple for message in messages for triple in message.triples], codebook)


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
        row[:] = tally(gold, predicted, codebook)
        for known, wanted, given in zip(
            classes.values(), labels(gold, codebook), labels(predicted, codebook), strict=True
        ):
            for label in wanted | given:
                known[label] += compare(wanted & {label}, given & {label})
    return tallies, classes


def as_score(counts: Tallies) -> Score:
    right, predicted, gold = map(int, counts)
    precision, recall = right / max(1, predicted), right / max(1, gold)
    return Score(precision=precision, recall=recall, f1=float(f1(counts)), gold=gold, predicted=predicted)


def _resampled_f1(tallies: Tallies, messages: Sequence[Message]) -> Tallies:
    """F1 of each resample and metric. A group's messages are drawn together; every system gets the same draws."""
    _, group_of = np.unique(np.array([one.group or one.id for one in messages], object), return_inverse=True)
    groups = np.zeros((group_of.max() + 1, tallies[0].size))
    np.add.at(groups, group_of, tallies.reshape(len(messages), -1))
    rng, count = np.random.default_rng(0), len(groups)
    sums = [np.bincount(rng.integers(count, size=count), minlength=count) @ groups for _ in range(RESAMPLES)]
    return f1(np.reshape(sums, (RESAMPLES, len(METRICS), 3)))


def interval(values: Tallies) -> tuple[float, float]:
    """The middle 95% of resampled values."""
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def judged(messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook) -> list[tuple[float, bool]]:
    """Each predicted triple's confidence, if it has one, and whether it is exactly right."""
    messages, replies = in_sections(messages, replies)
    return _judged(_comparable_gold(messages, codebook), replies, _read(replies, codebook), codebook)


def _judged(
    messages: Sequence[Message], replies: Sequence[Reply], outputs: Sequence[Output], codebook: Codebook
) -> list[tuple[float, bool]]:
    found = []
    for message, reply, output in zip(messages, replies, outputs, strict=True):
        confidences = {comparable(triple, codebook): value for triple, value in reply.confidences.items()}
        gold, given = message.triples, output.triples
        found += [(confidences[triple], triple in gold) for triple in dict.fromkeys(given) if triple in confidences]
    return found


def _confidence_auroc(verdicts: Sequence[tuple[float, bool]]) -> float | None:
    """The chance that a right triple has a higher confidence than a wrong one. A tie counts half."""
    right, wrong = ([value for value, verdict in verdicts if verdict == side] for side in (True, False))
    if not right or not wrong:
        return None
    wrong.sort()
    below, not_above = np.searchsorted(wrong, right, "left"), np.searchsorted(wrong, right, "right")
    return float(np.mean(below + not_above) / (2 * len(wrong)))


def _rates(
    messages: Sequence[Message], replies: Sequence[Reply], outputs: Sequence[Output], codebook: Codebook
) -> Rates:
    given = [(message, triple) for message, output in zip(messages, outputs, strict=True) for triple in output.triples]
    written = [at for at, reply in enumerate(replies) if reply.cut_off is not None]
    return Rates(
        valid_json=_mean([outputs[at].valid_json for at in written]),
        valid_labels=_mean([codebook.allows(triple, message.direction) for message, triple in given]),
        verbatim_spans=_mean([is_verbatim(triple.span, message) for message, triple in given]),
        cut_off=_mean([bool(replies[at].cut_off) for at in written]),
    )
