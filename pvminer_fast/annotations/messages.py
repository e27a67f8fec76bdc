"""Messages and their triples from annotated text, an annotation sheet or the authors' layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pvminer_fast.annotations.blocks import Blocks, in_blocks
from pvminer_fast.annotations.codebook import Codebook, Direction, as_direction, is_blank
from pvminer_fast.annotations.tables import Data, Row, read_rows
from pvminer_fast.annotations.triples import KEYS, Triple, locate, serialise
from pvminer_fast.errors import UserError

_LAYOUTS = "`text` with `annotations`; `text` with `Code`, `Sub-code` and `Span`; or `query` with `answer`"
_DIRECTION_LINE = re.compile(r"\nTO_PAT_YN:[^\S\n]*([YN])\b")
_PROBLEMS_SHOWN = 10
MAX_TRIPLES = 1000  # of a message; matching and grouping compare each with every other


@dataclass(frozen=True, slots=True)
class Message:
    id: str  # the row's id, or else "message 12" for the file's twelfth
    text: str  # empty in the authors' layout without `context`
    triples: tuple[Triple, ...] = ()
    direction: Direction | None = None
    query_blocks: Blocks = ()  # the whole prompt, where the file brings its own
    group: str = ""
    place: str = ""  # what an error calls it: its id, or else "row 14"

    @property
    def query(self) -> str:
        return "".join(self.query_blocks)

    @property
    def wording(self) -> str:
        """What two copies of a message share, whatever their case and spacing."""
        return " ".join((self.text or self.query).casefold().split())

    def contains(self, span: str) -> bool:
        return bool(span.strip()) and span in (self.text or self.query)

    def as_row(self) -> dict[str, Any]:
        """A row that reads back as this message."""
        row: dict[str, Any] = {"id": self.id, "TO_PAT_YN": self.direction, "group": self.group or None}
        if self.query_blocks:
            return row | {"query": self.query, "context": self.text, "answer": serialise(self.triples)}
        return row | {"text": self.text, "annotations": [triple.as_json() for triple in self.triples]}


def read_messages(
    path: Data, codebook: Codebook | None, *, group_by: str | None = None, strict: bool = True
) -> list[Message]:
    """Read messages. Without a codebook their triples are left unread, and a blank text is kept as an empty one.

    With `strict`, labels that the codebook does not allow are an error.
    """
    return messages_from(read_rows(path), codebook, group_by=group_by, strict=strict)


def messages_from(
    rows: Iterable[Row], codebook: Codebook | None, *, group_by: str | None = None, strict: bool = True
) -> list[Message]:
    messages: dict[object, Message] = {}
    problems: list[str] = []
    wrong_rows = 0
    key: object = None
    for row in rows:
        message = _read_row(row, group_by)
        in_sheet = "Code" in row and "annotations" not in row and not message.query_blocks
        if message.id or not in_sheet:
            key = message.id or len(messages)
        elif key not in messages or not _continues(messages[key], message, row):
            key = message.text.strip(), message.direction
        if key not in messages:
            messages[key] = _start(row, message, len(messages) + 1, group_by, labelled=bool(codebook))
        elif not in_sheet:
            raise row.error("an earlier row has the same `id`. Give each message its own.")
        elif column := _contradiction(messages[key], message):
            raise row.error(f"`{column}` differs from an earlier row of the same message. Give each its own `id`.")
        if codebook:
            known = messages[key]
            triples = _read_triples(row, in_sheet)
            if len(known.triples) + len(triples) > MAX_TRIPLES:
                raise row.error(f"a message has more than {MAX_TRIPLES:,} triples. Split it.")
            triples = [_tidy(triple, known.text, codebook) for triple in triples]
            if strict and (wrong := [triple for triple in triples if not codebook.allows(triple, known.direction)]):
                wrong_rows += 1
                if wrong_rows <= _PROBLEMS_SHOWN:
                    problems.append(str(row.error(codebook.problem(wrong[0], known.direction))))
            # Rows grouped by text may come from several equal messages, whose triples should not pile up.
            new = (triple for triple in triples if message.id or triple not in known.triples)
            messages[key] = replace(known, triples=(*known.triples, *new))
    if problems:
        more = [f"... and {wrong_rows - len(problems)} more rows."] if wrong_rows > len(problems) else []
        raise UserError("\n".join(problems + more))
    return list(messages.values())


def _read_row(row: Row, group_by: str | None) -> Message:
    if "text" not in row and "query" not in row:
        raise row.error(f"no `text` or `query` column. Messages need {_LAYOUTS}.")
    query = "" if "text" in row and "answer" not in row else row.text("query")
    stated = _DIRECTION_LINE.findall("\n" + query)
    try:
        direction = as_direction(row.name("TO_PAT_YN") or (stated[-1] if stated else ""))
    except ValueError:
        raise row.error("`TO_PAT_YN` must be Y, N or blank.") from None
    text = row.text("context" if query and "context" in row else "text")
    group = row.name(group_by).casefold() if group_by else ""
    return Message(row.name("id"), text, (), direction, in_blocks(query), group)


def _start(row: Row, message: Message, position: int, group_by: str | None, *, labelled: bool) -> Message:
    if not (message.query or message.text).strip():
        if labelled:
            raise row.error(f"`{'text' if 'text' in row else 'query'}` is blank. Fill it in, or remove the row.")
        message = replace(message, text="", query_blocks=())
    if group_by and not message.group:
        raise row.error(f"`{group_by}` is missing or blank. data.group_by must name a column that every row fills.")
    return replace(message, id=message.id or f"message {position}", place=message.id or f"row {row.number}")


def _continues(above: Message, message: Message, row: Row) -> bool:
    """Whether a sheet's row without an id belongs to the message above. A CSV file has blanks for merged cells."""
    if message.direction not in (None, above.direction):
        return False
    return message.wording == above.wording if message.wording else bool(locate(row.text("Span"), above.text))


def _contradiction(first: Message, later: Message) -> str | None:
    if later.wording not in ("", first.wording):
        return "text"
    if later.direction not in (None, first.direction):
        return "TO_PAT_YN"
    return "data.group_by" if later.group not in ("", first.group) else None


def _read_triples(row: Row, in_sheet: bool) -> list[Triple]:
    if in_sheet:
        if "Span" not in row:
            raise row.error(f"no `Span` column. Messages need {_LAYOUTS}.")
        items = [] if all(is_blank(row.text(key)) for key in KEYS) else [row]
    else:
        column = "annotations" if "annotations" in row or "query" not in row else "answer"
        if column not in row:
            raise row.error(f"no labels. Messages need {_LAYOUTS}.")
        listed = row.parsed(column)
        listed = row.inner(listed, f"`{column}`")["results"] if isinstance(listed, dict) else listed
        if not isinstance(listed, list):
            raise row.error(f"`{column}` must be a list of Code, Sub-code and Span. Write [] where there are none.")
        items = [row.inner(item, f"each entry of `{column}`") for item in listed]
    triples = [Triple(*(item.text(key).strip() for key in KEYS)) for item in items]
    for triple in triples:
        if not triple.code or not triple.span:
            raise row.error(f"a triple has no `{'Span' if triple.code else 'Code'}`. Fill it in, or remove the triple.")
    return triples


def _tidy(triple: Triple, text: str, codebook: Codebook) -> Triple:
    """Labels as the codebook spells them, and the Span as the message does. A Span that is not there is kept."""
    found = locate(triple.span, text) if text else None
    return codebook.respell(triple._replace(span=text[found[0] : found[1]]) if found else triple)
