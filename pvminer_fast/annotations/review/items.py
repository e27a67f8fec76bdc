"""Each message with its prediction and the user's own columns, the doubtful ones first."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pvminer_fast.annotations.annotators import annotator_column
from pvminer_fast.annotations.formats.rows import Lost, Row, fold, warn_once
from pvminer_fast.annotations.messages import Message, stream_messages

FIRST_COLUMNS = ("id", "text", "Code", "Sub-code", "Span", "confidence", "problems")
LAST_COLUMNS = ("start", "end", "text_start", "format_version")
_NOT_CARRIED = {*map(fold, (*FIRST_COLUMNS, *LAST_COLUMNS, "TO_PAT_YN", "annotations", "answer", "query"))}
_RENAMED = {*map(fold, ("confidence", "problems", "start", "end"))}  # where they are the user's own


class Source(NamedTuple):
    message: Message
    columns: dict[str, Any]


class Item(NamedTuple):
    message: Message
    columns: dict[str, Any]  # the user's own, by their headers
    triples: list[dict[str, Any]]  # as a prediction has them
    cut_off: bool

    @property
    def sureness(self) -> float:
        """That of its least sure triple. A fault comes before any doubt, and an empty answer after."""
        if self.cut_off or not all(triple["valid"] for triple in self.triples):
            return -1
        return min((triple["confidence"] or 0 for triple in self.triples), default=2)


def read_sources(rows: Iterable[Row], context: Sequence[str]) -> list[Source]:
    found = []
    for message, row in stream_messages(rows, {}, context):
        if message.query_blocks and not message.text:
            raise row.error("a file for review needs the message apart from its `query`. Add it as `context`.")
        found.append(Source(message, _own_columns(row, message)))
    return found


def _own_columns(row: Row, message: Message) -> dict[str, Any]:
    """Those that held earlier labels, or named who gave them, do not describe the model's."""
    found: dict[str, Any] = {"TO_PAT_YN": message.direction} if message.direction or "TO_PAT_YN" in row else {}
    skipped = {annotator_column(tuple(row.cells)), "context" if message.query_blocks else ""}
    skipped |= _NOT_CARRIED if "Span" in row else _NOT_CARRIED - _RENAMED
    for header, (name, cell) in zip(row.headers, row.cells.items(), strict=True):
        if name not in skipped:
            value = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else cell
            found[f"{header} (original)" if name in _RENAMED else str(header)] = (
                None if isinstance(cell, Lost) else value
            )
    return found


def in_review_order(sources: Sequence[Source], predictions: Iterable[dict[str, Any]]) -> list[Item]:
    pairs = zip(sources, predictions, strict=True)
    items = [Item(*source, row["triples"], row["cut_off"]) for source, row in pairs if source.message.wording]
    if blank := len(sources) - len(items):
        warn_once(f"{blank:,} message(s) with a blank text are left out, as there is nothing to review.")
    return sorted(items, key=lambda item: item.sureness)
