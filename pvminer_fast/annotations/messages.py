"""Messages and their triples from annotated text, an annotation sheet or the authors' layout."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from pvminer_fast.annotations.blocks import Blocks, in_blocks
from pvminer_fast.annotations.codebook import Codebook, Direction, as_direction
from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.labels import read_triples, tidy, wrong_layout
from pvminer_fast.annotations.sheets import SheetLabels, refuse_row_numbers
from pvminer_fast.annotations.tables import Data, Row, read_rows
from pvminer_fast.annotations.triples import Triple, locate, serialise
from pvminer_fast.errors import UserError

_DIRECTION_LINE = re.compile(r"\nTO_PAT_YN:[^\S\n]*([YN])\b")
_PROBLEMS_SHOWN = 10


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

    def __reduce__(self) -> tuple[type["Message"], tuple[Any, ...]]:
        """Several times as fast as a dataclass's own, and `predict` pickles every message."""
        return Message, _FIELDS(self)

    def contains(self, span: str) -> bool:
        return bool(span.strip()) and span in (self.text or self.query)

    def as_row(self) -> dict[str, Any]:
        """A row that reads back as this message."""
        row: dict[str, Any] = {"id": self.id, "TO_PAT_YN": self.direction, "group": self.group or None}
        if self.query_blocks:
            return row | {"query": self.query, "context": self.text, "answer": serialise(self.triples)}
        return row | {"text": self.text, "annotations": [triple.as_json() for triple in self.triples]}


_FIELDS = attrgetter(*(field.name for field in fields(Message)))


class Known(Protocol):
    """The messages read so far: a dict, or something like it on disk."""

    def __len__(self) -> int: ...
    def __setitem__(self, key: object, message: Message, /) -> None: ...
    def get(self, key: object, /) -> Message | None: ...


class _Met(NamedTuple):
    row: Row
    key: object
    message: Message
    first: bool  # of its message's rows
    in_sheet: bool


def read_messages(
    path: Data, codebook: Codebook | None, *, group_by: str | None = None, strict: bool = True
) -> list[Message]:
    """Read messages. Without a codebook their triples are left unread, and a blank text is kept as an empty one.

    With `strict`, labels that the codebook does not allow are an error.
    """
    return messages_from(read_rows(path), codebook, group_by=group_by, strict=strict)


def stream_messages(data: Data, known: Known) -> Iterator[Message]:
    """The messages of `read_messages` without a codebook, each as soon as it is read. They are also put in `known`."""
    return (met.message for met in _meet(read_rows(data), known, None, labelled=False) if met.first)


def messages_from(
    rows: Iterable[Row], codebook: Codebook | None, *, group_by: str | None = None, strict: bool = True
) -> list[Message]:
    messages: dict[object, Message] = {}
    sheets: dict[object, SheetLabels] = {}
    problems: list[str] = []
    wrong_rows = 0
    for row, key, known, first, in_sheet in _meet(rows, messages, group_by, labelled=bool(codebook)):
        if not codebook:
            continue
        triples = [tidy(triple, known.text, codebook) for triple in read_triples(row, in_sheet)]
        if strict and (wrong := [triple for triple in triples if not codebook.allows(triple, known.direction)]):
            wrong_rows += 1
            if wrong_rows <= _PROBLEMS_SHOWN:
                problems.append(str(row.error(codebook.problem(wrong[0], known.direction))))
        if in_sheet:
            sheets.setdefault(key, SheetLabels(row, known.text)).add(row, triples)
        elif first:
            messages[key] = replace(known, triples=tuple(triples))
        elif sorted(triples) != sorted(known.triples):
            raise row.error("conflicts with an earlier row of the same `id` and text, whose triples differ. Keep one.")
    if problems:
        more = [f"... and {wrong_rows - len(problems)} more rows."] if wrong_rows > len(problems) else []
        raise UserError("\n".join(problems + more))
    for key, labels in sheets.items():
        messages[key] = replace(messages[key], triples=labels.agreed())
    refuse_row_numbers([((messages[key].direction, messages[key].group), labels) for key, labels in sheets.items()])
    return list(messages.values())


def _meet(rows: Iterable[Row], messages: Known, group_by: str | None, *, labelled: bool) -> Iterator[_Met]:
    """Find the message that each row belongs to, adding it to `messages` if it is new."""
    key: object = None
    known: Message | None = None
    blank = 0
    for row in rows:
        message = _read_row(row, group_by)
        in_sheet = "Code" in row and ("Span" in row or "Sub-code" in row) and "annotations" not in row
        in_sheet &= not message.query_blocks
        if message.id or not in_sheet:
            key = message.id or len(messages)
        elif known is None or not _continues(known, message, row):
            key = (message.text.strip(), message.direction) if message.wording else len(messages)
        known = messages.get(key)
        first = known is None
        if known is None:
            known = messages[key] = _start(row, message, len(messages) + 1, group_by, labelled=labelled)
            blank += not (known.text or known.query).strip()
        elif not in_sheet and (not _same_text(known, message) or _contradiction(known, message)):
            raise row.error("an earlier row has the same `id`. Give each message its own.")
        elif column := _contradiction(known, message):
            raise row.error(f"`{column}` differs from an earlier row of the same message. Give each its own `id`.")
        elif not in_sheet:
            warn_once(f"{row.path}: rows that repeat an earlier `id` and its message count once.")
        yield _Met(row, key, known, first, in_sheet)
    if blank and not labelled:
        warn_once(f"{row.path}: {blank} of {len(messages)} messages have a blank text.")


def _read_row(row: Row, group_by: str | None) -> Message:
    if "text" not in row and "query" not in row:
        raise wrong_layout(row, "no `text` or `query` column")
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
    return _same_text(above, message) if message.wording else bool(locate(row.text("Span"), above.text))


def _same_text(first: Message, later: Message) -> bool:
    """Up to case, spacing, and the quotes and dashes that a spreadsheet corrects as one types."""
    if later.wording == first.wording:
        return True
    found = locate(later.text.strip(), first.text)
    return found is not None and first.text[found[0] : found[1]] == first.text.strip()


def _contradiction(first: Message, later: Message) -> str | None:
    if later.wording and not _same_text(first, later):
        return "text"
    if later.direction not in (None, first.direction):
        return "TO_PAT_YN"
    return "data.group_by" if later.group not in ("", first.group) else None
