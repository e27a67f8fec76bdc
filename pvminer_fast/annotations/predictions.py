"""A model's replies, as `predict` writes them and as `evaluate` and `confusions` read them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pvminer_fast.annotations.alignment import Clues, align, text_digest
from pvminer_fast.annotations.codebook import Codebook, as_direction
from pvminer_fast.annotations.matching import comparable, is_verbatim
from pvminer_fast.annotations.messages import Message, messages_from
from pvminer_fast.annotations.spans import Place, locate, locate_in_order
from pvminer_fast.annotations.tables import Data, Row, fold, read_rows
from pvminer_fast.annotations.triples import Triple, answer_start, parse_output, serialise


class Reply(NamedTuple):
    output: str
    cut_off: bool | None  # it was ended before the model ended it; None for annotations, which we spell as a reply
    confidences: Mapping[Triple, float] = {}  # from 0 to 1; empty where there were no log-probs
    samples: tuple["Reply", ...] = ()  # that this one was voted from


def prediction_row(message: Message, reply: Reply, codebook: Codebook) -> dict[str, Any]:
    """The reply with its triples, each with its offsets and what is wrong with it."""
    triples, listed = parse_output(reply.output).triples, []
    for triple, place in zip(triples, locate_in_order((one.span for one in triples), message.text), strict=True):
        (start, end), problems = place or (None, None), triple_problems(triple, message, codebook)
        found = {"start": start, "end": end, "confidence": reply.confidences.get(triple)}
        listed.append(triple.as_json() | found | {"valid": not problems, "problems": problems})
    about = {"text_digest": text_digest(message.text or message.query), "TO_PAT_YN": message.direction}
    row = {"id": message.id, "output": reply.output, "cut_off": reply.cut_off, "triples": listed}
    samples = [{"output": sample.output, "cut_off": sample.cut_off} for sample in reply.samples]
    return row | ({"samples": samples} if samples else {}) | about


def stored_reply(row: Mapping[str, Any]) -> Reply:
    """The reply that `prediction_row` was given, without its samples' own confidences."""
    samples = tuple(Reply(sample["output"], sample["cut_off"]) for sample in row.get("samples", ()))
    return Reply(row["output"], row["cut_off"], read_confidences(row.get("triples")), samples)


def read_samples(path: Path) -> list[tuple[Reply, ...]]:
    """Of each row of a file that `predict` wrote. A reply without samples, as to a blank text, is its only one."""
    with path.open("rb") as lines:
        return [reply.samples or (reply,) for reply in map(stored_reply, map(json.loads, lines))]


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
    source: Data, messages: Sequence[Message], codebook: Codebook | None = None, *, same_file: bool = False
) -> list[Reply]:
    """The reply to each message. With a codebook, annotated messages may stand for replies.

    `same_file` vouches that the replies were predicted from these very messages, so that any id can be trusted.
    """
    rows = list(read_rows(source))
    annotated = ("annotations", "Code", "answer")
    if codebook and not any("output" in row for row in rows) and any(name in rows[0] for name in annotated):
        others = messages_from(rows, codebook, strict=False)
        replies = [Reply(serialise(other.triples), None) for other in others]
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
    return Reply(output, cut_off, read_confidences(row["triples"]))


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
