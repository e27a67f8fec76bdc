"""Which prediction answers which message: by id, by text, or by an order that the Spans bear out."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pvminer_fast.annotations.codebook import Direction
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.spans import Place, bare, compose, locate
from pvminer_fast.annotations.triples import parse_output
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest

log = logging.getLogger(__name__)
_POSITION = re.compile(r"message \d+")  # the id of a message that has none
_LOOSE = 24  # characters of a text's digest that survive retyping
_REMEDY = "Give each prediction its message's `id` or `text`, or run the same `predict` again, which adds a digest."


def text_digest(text: str) -> str:
    """Its start survives retyping, and its end tells such copies apart. It is stored, so it must never change."""
    return digest(bare(text))[:_LOOSE] + digest(compose(text).split())[:8]


class Clues(NamedTuple):
    """What a prediction shows of the message that it answers."""

    id: str
    place: str  # what an error calls it
    output: str
    digests: Sequence[str]  # of its text and its query, where it has them
    direction: Direction | None
    offsets: Sequence[tuple[str, Place | None]] = ()  # Spans, and where `predict` found them, if it did

    @classmethod
    def of(cls, message: Message, output: str = "") -> Self:
        digests = [text_digest(text) for text in (message.text, message.query) if text] or [text_digest("")]
        return cls(message.id, message.place, output, digests, message.direction)

    @property
    def wordings(self) -> set[str]:
        return {one[:_LOOSE] for one in self.digests}

    def agrees_with(self, other: Self) -> bool:
        return bool(self.wordings & other.wordings) and {self.direction, other.direction} != {"Y", "N"}


def align(predictions: Sequence[Clues], messages: Sequence[Message], path: Path, *, same_file: bool) -> list[int]:
    """The index of each message's prediction. None may be missing, and those for other messages are ignored."""
    if not any(one.id or one.digests for one in predictions):
        if len(predictions) != len(messages):
            raise UserError(f"{path} has {len(predictions)} rows for {len(messages)} messages. {_REMEDY}")
        _check_order(predictions, messages, path, whole=True)
        return list(range(len(messages)))
    index = _Index(predictions, path)
    found = [index.find(message, position) for position, message in enumerate(messages)]
    if missing := [message.place for message, at in zip(messages, found, strict=True) if at is None]:
        raise UserError(
            f"{path} has no prediction for {len(missing)} of {len(messages)} messages, the first being {missing[0]}. "
            "Finish `predict`, or make the ids or the texts agree."
        )
    chosen = [at for at in found if at is not None]
    unsure = [
        (predictions[at], message)
        for at, message in zip(chosen, messages, strict=True)
        if _has_no_id(message) and not predictions[at].digests
    ]
    if unsure and not same_file:
        rows, theirs = zip(*unsure, strict=True)
        _check_order(rows, theirs, path, whole=len(predictions) == len(messages))
    return chosen


def _has_no_id(message: Message) -> bool:
    return bool(_POSITION.fullmatch(message.id)) and message.place not in ("", message.id)


class _Index:
    def __init__(self, predictions: Sequence[Clues], path: Path) -> None:
        self._predictions, self._path = predictions, path
        self._by_id: dict[str, int] = {}
        # Of copies that differ in nothing but their id, the first stands for all.
        self._by_text: dict[str, dict[object, int]] = defaultdict(dict)
        for at, one in enumerate(predictions):
            for wording in one.wordings:
                self._by_text[wording].setdefault((one.output, one.direction, *one.digests), at)
            if not one.id or (one.digests and _POSITION.fullmatch(one.id)):
                continue
            if self._by_id.setdefault(one.id, at) != at:
                remedy = "Keep one prediction for each message."
                raise UserError(f"{path}, {one.place}: an earlier row has the same `id`. {remedy}")

    def find(self, message: Message, position: int) -> int | None:
        if (at := self._by_id.get(message.id)) is None:
            wanted = Clues.of(message)
            for one in self._predictions[position : position + 1]:  # order still tells copies of a text apart
                if one.direction in (None, wanted.direction) and not set(one.digests).isdisjoint(wanted.digests):
                    return position
            return self._with_text(wanted)
        one = self._predictions[at]
        if one.digests:
            fits = one.agrees_with(Clues.of(message))
        else:  # without an id, the order is checked more strictly afterwards
            found = (locate(span, message.text) for span, place in one.offsets if place)
            fits = _has_no_id(message) or not message.text or all(found)
        if not fits:
            raise UserError(
                f"{self._path}: the prediction with the id {message.id} is for another text or TO_PAT_YN than the gold "
                "message with that id. Mend the ids, or remove them to match by text, or predict from the gold file."
            )
        return at

    def _with_text(self, wanted: Clues) -> int | None:
        ranked = defaultdict(list)
        for at in sorted({at for wording in wanted.wordings for at in self._by_text.get(wording, {}).values()}):
            if (one := self._predictions[at]).agrees_with(wanted):
                ranked[one.direction == wanted.direction, not set(one.digests).isdisjoint(wanted.digests)].append(at)
        if not ranked:
            return None
        best = ranked[max(ranked)]
        if len({parse_output(self._predictions[at].output).triples for at in best}) > 1:
            places = " and ".join(self._predictions[at].place for at in best[:2])
            raise UserError(
                f"{self._path}: {places} give different answers for the text of the gold's {wanted.place}. "
                "Keep one, or give the messages an `id` in both files."
            )
        return best[0]


def _check_order(predictions: Sequence[Clues], messages: Sequence[Message], path: Path, *, whole: bool) -> None:
    """Refuse an order that the Spans speak against, or that matters and has no Span to speak for it.

    Unless `whole`, there are further predictions, so the last message must show that none before it was left out.
    """
    answers = [parse_output(one.output).triples for one in predictions]
    texts = [message.text or message.query for message in messages]
    spans = [sorted((triple.span for triple in answer if triple.span.strip()), key=len) for answer in answers]
    borne_out = [
        any(place for _, place in one.offsets) or bool(own and locate(own[-1], text))
        for one, own, text in zip(predictions, spans, texts, strict=True)
    ]
    unclaimed = [text for text, sure in zip(texts, borne_out, strict=True) if not sure]
    for one, message, own, sure in zip(predictions, messages, spans, borne_out, strict=True):
        if one.offsets and message.text:
            moved = not all(_stands_at(span, place, message) for span, place in one.offsets)
        else:
            moved = bool(own) and not sure and any(all(span in text for span in reversed(own)) for text in unclaimed)
        if moved:
            raise UserError(
                f"{path} can be matched only by order, and the Spans of its {one.place} are from another message than "
                f"the gold's {message.place}. {_REMEDY}"
            )
    if not (any(borne_out) or len(set(answers)) == 1 if whole else borne_out[-1]):
        raise UserError(f"{path} can be matched only by order, and no Span shows that the order is right. {_REMEDY}")
    if doubtful := sum(bool(answer) and not sure for answer, sure in zip(answers, borne_out, strict=True)):
        log.warning("%s is matched by order, which the Spans of %d row(s) neither confirm nor refute.", path, doubtful)


def _stands_at(span: str, place: Place | None, message: Message) -> bool:
    return bool(locate(span, message.text[slice(*place)])) if place else not message.contains(span)
