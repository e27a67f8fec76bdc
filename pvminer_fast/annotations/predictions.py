"""A model's replies, as `predict` writes them and as `evaluate` and `confusions` read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.tables import Row, fold, read_rows
from pvminer_fast.annotations.triples import Triple, locate, parse_output
from pvminer_fast.errors import UserError


class Reply(NamedTuple):
    output: str
    cut_off: bool  # it was ended before the model ended it
    confidences: Mapping[Triple, float] = {}  # from 0 to 1; empty where there were no log-probs


def prediction_row(message: Message, reply: Reply) -> dict[str, Any]:
    """The reply with its triples and their character offsets, which are null for a Span not in the message."""
    triples = []
    for triple in parse_output(reply.output).triples:
        start, end = locate(triple.span, message.text) or (None, None)
        triples.append(triple.as_json() | {"start": start, "end": end, "confidence": reply.confidences.get(triple)})
    return {"id": message.id, "output": reply.output, "cut_off": reply.cut_off, "triples": triples}


def read_confidences(triples: Any) -> dict[Triple, float]:
    """From a row's `triples`. Another tool's file may lack that column, or keep something else in it."""
    found: dict[Triple, float] = {}
    for item in triples if isinstance(triples, list) else ():
        match item:
            case {"Code": str(code), "Sub-code": str(sub), "Span": str(span), "confidence": float() | int() as value}:
                if 0 <= value <= 1:
                    found.setdefault(Triple(code, sub, span), value)
    return found


def read_replies(path: str | Path, messages: Sequence[Message]) -> list[Reply]:
    """The reply to each message: by id, or in order where the file has no ids. None may be missing."""
    rows = list(read_rows(path))
    if not any(row.name("id") for row in rows):
        if len(rows) != len(messages):
            raise UserError(f"{path} has {len(rows)} rows for {len(messages)} messages. Give each row its `id`.")
        return [_read_reply(row) for row in rows]
    replies: dict[str, Reply] = {}
    for row in rows:
        if (name := row.name("id")) in replies:
            raise row.error("an earlier row has the same `id`. Keep one prediction for each message.")
        replies[name] = _read_reply(row)
    if missing := [message.place for message in messages if message.id not in replies]:
        raise UserError(
            f"{path} has no prediction for {len(missing)} of {len(messages)} messages, the first being {missing[0]}. "
            "Finish `predict`, or make the ids agree."
        )
    return [replies[message.id] for message in messages]


def _read_reply(row: Row) -> Reply:
    if "output" not in row:
        raise row.error("no `output` column. Predictions need `id` and `output`, the model's raw text.")
    output = row.text("output")
    if row["cut_off"] is not None:
        cut_off = fold(row.text("cut_off")) in ("true", "1")
    else:
        cut_off = output.count("{") > output.count("}") and not parse_output(output).valid_json
    return Reply(output, cut_off, read_confidences(row["triples"]))
