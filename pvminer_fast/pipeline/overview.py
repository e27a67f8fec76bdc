"""How good a run's model is, for a reader who wants to know whether to use it: the figures that open the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from pvminer_fast.annotations.agreement import Agreement
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import all_comparable
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.metrics import as_score, in_sections, judged, score
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.scores import Evaluation, Score
from pvminer_fast.annotations.sections import LONG, SECTION
from pvminer_fast.annotations.triples import Triple, label_of, parse_output, serialise

REVIEWED = (0, 0.1, 0.25, 0.5, 0.75)


class Tested(NamedTuple):
    """Of one run or fold: what it learnt from, its test messages, and the answers of the model that it chose."""

    train: list[Message]
    messages: list[Message]
    replies: list[Reply]


class Review(BaseModel):
    """What checking the least confident triples gives, if every wrong one among them is removed."""

    share: float
    below: float | None  # the highest confidence among them
    precision: float
    caught: float | None  # of the wrong triples


class Overview(BaseModel):
    """Over the test messages of all folds."""

    test: Evaluation  # its baseline is the trivial one
    trivial: Evaluation  # of giving every whole message the commonest label
    groups: int
    folds: list[float]  # each one's mean F1
    agreement: Agreement | None
    pairs: dict[str, Score]  # by "Code: Sub-code", counted in messages
    review: list[Review]


def overview(folds: Sequence[Tested], everything: Sequence[Message], codebook: Codebook) -> Overview:
    messages = [message for fold in folds for message in fold.messages]
    replies, trivial = [reply for fold in folds for reply in fold.replies], [*chain(*map(_trivial_replies, folds))]
    return Overview(
        test=score(messages, replies, codebook, trivial),
        trivial=score(messages, trivial, codebook),
        groups=len({message.group or message.id for message in messages}),
        folds=[score(fold.messages, fold.replies, codebook).mean_f1 for fold in folds] if len(folds) > 1 else [],
        agreement=Agreement.of(everything, codebook),
        pairs=_pair_scores(messages, replies, codebook),
        review=list(_review(judged(messages, replies, codebook))),
    )


def _trivial_replies(fold: Tested) -> Iterator[Reply]:
    """The commonest label in training, for the message's direction. A very long document has it on each section."""
    counts: dict[str | None, Counter[tuple[str, str]]] = defaultdict(Counter)
    for message in fold.train:
        for direction in {message.direction, None}:
            counts[direction].update(triple[:2] for triple in message.triples)
    for message in fold.messages:
        text, commonest = message.text or message.query, (counts[message.direction] or counts[None]).most_common(1)
        size = SECTION if len(message.text) > LONG else len(text)
        starts = tuple(range(0, len(text), size)) if commonest else ()
        yield Reply(serialise(Triple(*commonest[0][0], text[at : at + size]) for at in starts), None, starts=starts)


def _pair_scores(messages: Sequence[Message], replies: Sequence[Reply], codebook: Codebook) -> dict[str, Score]:
    """Labels outside the codebook are left out, as they can be any text."""
    counts = {(code, sub_code): np.zeros(3) for code in codebook.codes for sub_code in codebook.sub_codes_of(code)}
    for message, reply in zip(*in_sections(messages, replies), strict=True):
        answers = message.triples, parse_output(reply.output).triples
        gold, given = ({triple[:2] for triple in all_comparable(answer, codebook)} for answer in answers)
        for labels in (gold | given) & counts.keys():
            counts[labels] += labels in gold and labels in given, labels in given, labels in gold
    return {label_of(*labels): as_score(own) for labels, own in counts.items() if own.any()}


def _review(verdicts: list[tuple[float, bool]]) -> Iterator[Review]:
    ranked = sorted(verdicts, key=lambda verdict: verdict[0])  # by confidence alone, so that a tie favours nothing
    right = sum(verdict for _, verdict in ranked)
    for share in REVIEWED if ranked else ():
        checked = ranked[: int(share * len(ranked))]
        removed, wrong = sum(not verdict for _, verdict in checked), len(ranked) - right
        below, caught = checked[-1][0] if checked else None, removed / wrong if wrong else None
        yield Review(share=share, below=below, precision=right / (len(ranked) - removed), caught=caught)
