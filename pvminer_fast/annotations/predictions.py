"""A model's replies, as `predict` writes them and as `evaluate` and `confusions` read them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pvminer_fast.annotations.alignment import Clues, align, text_digest
from pvminer_fast.annotations.codebook import Codebook, as_direction
from pvminer_fast.annotations.joining import Found, join
from pvminer_fast.annotations.matching import comparable, is_verbatim
from pvminer_fast.annotations.messages import AS_USUAL, Message, messages_from
from pvminer_fast.annotations.sections import as_marks
from pvminer_fast.annotations.spans import Place, locate, locate_in_order
from pvminer_fast.annotations.tables import Columns, Data, Row, fold, read_rows
from pvminer_fast.annotations.triples import Mark, Triple, answer_start, parse_output, serialise
from pvminer_fast.config import ReadingConfig


class Reply(NamedTuple):
    output: str
    cut_off: bool | None  # it was ended before the model ended it; None for annotations, which we spell as a reply
    confidences: Mapping[Triple, float] = {}  # from 0 to 1; empty where there were no log-probs
    samples: tuple["Reply", ...] = ()  # that this one was voted from
    windows: tuple[tuple[Place, "Reply"], ...] = ()  # of a long document, which this one was joined from
    starts: tuple[int | None, ...] = ()  # of its triples' Spans, where they are known

    @property
    def marks(self) -> list[Mark]:
        return as_marks(parse_output(self.output).triples, self.starts)


def document_reply(text: str, windows: Sequence[tuple[Place, Reply]]) -> Reply:
    found = _joined(text, windows)
    confidences = {one.triple: one.confidence for one in found if one.confidence is not None}
    output, starts = serialise(one.triple for one in found), tuple(one.place[0] if one.place else None for one in found)
    return Reply(output, any(reply.cut_off for _, reply in windows), confidences, (), tuple(windows), starts)


def _located(text: str, reply: Reply) -> list[Found]:
    triples = parse_output(reply.output).triples
    return list(
        map(Found, triples, locate_in_order((one.span for one in triples), text), map(reply.confidences.get, triples))
    )


def _joined(text: str, windows: Sequence[tuple[Place, Reply]]) -> list[Found]:
    return join(text, [(place, _located(text[slice(*place)], reply)) for place, reply in windows])


def prediction_row(message: Message, reply: Reply, codebook: Codebook) -> dict[str, Any]:
    """The reply with its triples, each with its offsets and what is wrong with it."""
    listed = []
    for triple, place, confidence in (
        _joined(message.text, reply.windows) if reply.windows else _located(message.text, reply)
    ):
        near = replace(message, text=message.text[slice(*place)] if place else " ") if reply.windows else message
        (start, end), problems = place or (None, None), triple_problems(triple, near, codebook)
        found = {"start": start, "end": end, "confidence": confidence}
        listed.append(triple.as_json() | found | {"valid": not problems, "problems": problems})
    about = {"text_digest": text_digest(message.text or message.query), "TO_PAT_YN": message.direction}
    row = {"id": message.id, "output": reply.output, "cut_off": reply.cut_off, "triples": listed}
    windows = [{"start": start, "end": end} | _as_stored(own) for (start, end), own in reply.windows]
    return row | _samples_of(reply) | ({"windows": windows} if windows else {}) | about


def _samples_of(reply: Reply) -> dict[str, Any]:
    return (
        {"samples": [{"output": one.output, "cut_off": one.cut_off} for one in reply.samples]} if reply.samples else {}
    )


def _as_stored(reply: Reply) -> dict[str, Any]:
    triples = [triple.as_json() | {"confidence": value} for triple, value in reply.confidences.items()]
    return {"output": reply.output, "cut_off": reply.cut_off, "triples": triples} | _samples_of(reply)


def stored_reply(row: Mapping[str, Any]) -> Reply:
    """The reply that `prediction_row` was given, without its samples' own confidences."""
    samples = tuple(Reply(sample["output"], sample["cut_off"]) for sample in row.get("samples", ()))
    windows = tuple(((one["start"], one["end"]), stored_reply(one)) for one in row.get("windows", ()))
    starts = _read_starts(row.get("triples")) if windows else ()
    return Reply(row["output"], row["cut_off"], read_confidences(row.get("triples")), samples, windows, starts)


def _read_starts(triples: Any) -> tuple[int | None, ...]:
    starts = [item.get("start") for item in triples if isinstance(item, dict)] if isinstance(triples, list) else []
    return tuple(start if isinstance(start, int) and start >= 0 else None for start in starts)


def stored_replies(path: Path) -> list[Reply]:
    """Of each row of a file that `predict` wrote."""
    with path.open("rb") as lines:
        return list(map(stored_reply, map(json.loads, lines)))


def triple_problems(triple: Triple, message: Message, codebook: Codebook) -> list[str]:
    """Why a predicted triple is invalid, in the words of docs/prediction.md."""
    code, sub_code, _ = comparable(triple, codebook)
    known, verbatim = code in codebook.codes, is_verbatim(triple.span, message)
    present = verbatim or locate(triple.span, message.text or message.query)
    problems = {
        "unknown_code": not known,
        "wrong_sub_code": known and sub_code not in codebook.sub_codes_of(code),
        "wrong_direction": known and code not in codebook.codes_for(message.direction),
        "span_not_in_message": not present,
        "span_not_verbatim": present and not verbatim,
    }
    return [name for name, holds in problems.items() if holds]


def read_confidences(triples: Any) -> dict[Triple, float]:
    """From a row's `triples`. Another tool's file may lack that column, or keep something else in it."""
    found: dict[Triple, float] = {}
    for item in triples if isinstance(triples, list) else ():
        match item:
            case {"Code": str(code), "Sub-code": str(sub), "Span": str(span), "confidence": value}:
                with suppress(ValueError, TypeError, OverflowError):
                    if 0 <= float(value) <= 1:
                        found.setdefault(Triple(code, sub, span), float(value))
    return found


def read_replies(
    source: Data,
    messages: Sequence[Message],
    codebook: Codebook | None = None,
    *,
    same_file: bool = False,
    reading: ReadingConfig = AS_USUAL,
) -> list[Reply]:
    """The reply to each message. With a codebook, annotated messages may stand for replies.

    `same_file` vouches that the replies were predicted from these very messages, so that any id can be trusted.
    """
    rows = list(read_rows(source, Columns(reading.columns, optional=True)))
    annotated = ("annotations", "Code", "answer")
    if codebook and not any("output" in row for row in rows) and any(name in rows[0] for name in annotated):
        others = messages_from(rows, codebook, reading.model_copy(update={"group_by": None}), strict=False)
        replies = [Reply(serialise(other.triples), None, starts=other.starts) for other in others]
        clues = [Clues.of(other, reply.output) for other, reply in zip(others, replies, strict=True)]
    else:
        replies, clues = list(map(_read_reply, rows)), list(map(_read_clues, rows))
    return [replies[index] for index in align(clues, messages, rows[0].path, same_file=same_file)]


def _read_reply(row: Row) -> Reply:
    if "output" not in row:
        raise row.error("no `output` column. Predictions need `output`, the model's raw text, or else annotations.")
    output = row.text("output")
    if said := fold(row.name("cut_off")):
        if said not in ("true", "1", "yes", "y", "false", "0", "no", "n"):
            raise row.error("`cut_off` must be true, false or blank.")
        cut_off = said in ("true", "1", "yes", "y")
    else:
        answer = output[answer_start(output) :]
        unclosed = answer.count("{") > answer.count("}") or output.count("<think>") > output.count("</think>")
        cut_off = unclosed and not parse_output(output).valid_json
    return Reply(output, cut_off, read_confidences(row["triples"]), starts=_read_starts(row["triples"]))


def _read_clues(row: Row) -> Clues:
    try:
        direction = as_direction(row.name("TO_PAT_YN"))
    except ValueError:
        raise row.error("`TO_PAT_YN` must be Y, N or blank.") from None
    texts = [row.text(column) for column in ("text", *["query", "context"] * ("query" in row))]
    digests = [row.name("text_digest"), *(text_digest(text) for text in texts if text.strip())]
    offsets: list[tuple[str, Place | None]] = []
    for item in row["triples"] if "key" in row and isinstance(row["triples"], list) else ():  # so `predict` wrote it
        match item:
            case {"Span": str(span), "start": int(start), "end": int(end)}:
                offsets.append((span, (start, end)))
            case {"Span": str(span), "start": None}:
                offsets.append((span, None))
    return Clues(row.name("id"), f"row {row.number}", row.text("output"), [*filter(None, digests)], direction, offsets)
