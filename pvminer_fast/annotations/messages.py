"""Messages and their triples from annotated text, an annotation sheet or the authors' layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from pvminer_fast.annotations.annotators import annotator_of, settle
from pvminer_fast.annotations.blocks import Blocks, in_blocks
from pvminer_fast.annotations.codebook import Codebook, Direction, as_direction
from pvminer_fast.annotations.formats.rows import Unlabelled, warn_once
from pvminer_fast.annotations.labels import as_predicted, read_marks, resolve, tidy, wrong_layout
from pvminer_fast.annotations.sections import LONG, as_marks
from pvminer_fast.annotations.sheets import Labels, refuse_row_numbers
from pvminer_fast.annotations.spans import Place, locate_in_order
from pvminer_fast.annotations.tables import Columns, Data, Row, read_rows
from pvminer_fast.annotations.triples import Mark, Triple, locate, serialise
from pvminer_fast.config import ReadingConfig
from pvminer_fast.errors import UserError

AS_USUAL = ReadingConfig()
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
    context: tuple[tuple[str, str], ...] = ()  # the other columns that the template shows
    starts: tuple[int | None, ...] = ()  # of a long document's Spans, where its file has them
    versions: tuple[tuple[str, tuple[Mark, ...]], ...] = ()  # each annotator's, where there are several

    @property
    def marks(self) -> list[Mark]:
        return as_marks(self.triples, self.starts)

    @property
    def places(self) -> list[Place | None]:
        return locate_in_order((triple.span for triple in self.triples), self.text, self.starts)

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
        listed = [triple.as_json() | ({} if start is None else {"start": start}) for triple, start in self.marks]
        return row | dict(self.context) | {"text": self.text, "annotations": listed}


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
    path: Data,
    codebook: Codebook | None,
    *,
    group_by: str | None = None,
    strict: bool = True,
    reading: ReadingConfig = AS_USUAL,
    context: Sequence[str] = (),
) -> list[Message]:
    """Read messages. Without a codebook their triples are left unread, and a blank text is kept as an empty one.

    With `strict`, labels that the codebook does not allow are an error.
    """
    reading = reading.model_copy(update={"group_by": group_by}) if group_by else reading
    return messages_from(read_rows(path, Columns(reading.columns)), codebook, reading, context, strict=strict)


def stream_messages(rows: Iterable[Row], known: Known, context: Sequence[str]) -> Iterator[tuple[Message, Row]]:
    """Messages without their triples, each with its first row, as they are read. They are also put in `known`."""
    return ((met.message, met.row) for met in _meet(rows, known, None, context, labelled=False) if met.first)


def messages_from(
    rows: Iterable[Row],
    codebook: Codebook | None,
    reading: ReadingConfig = AS_USUAL,
    context: Sequence[str] = (),
    *,
    strict: bool = True,
) -> list[Message]:
    messages: dict[object, Message] = {}
    given: dict[object, Labels] = {}
    problems: list[str] = []
    wrong_rows, rows = 0, _labelled(rows, reading) if codebook else rows
    for row, key, known, _, in_sheet in _meet(rows, messages, reading.group_by, context, labelled=bool(codebook)):
        if not codebook:
            continue
        if not (marks := (invalid := None if strict or not in_sheet else as_predicted(row))):
            marks = [tidy(mark, known.text) for mark in read_marks(row, in_sheet, known.text)]
            marks = resolve(row, marks, codebook, known.direction)
        if strict and (wrong := [triple for triple, _ in marks if not codebook.allows(triple, known.direction)]):
            wrong_rows += 1
            if wrong_rows <= _PROBLEMS_SHOWN:
                problems.append(str(row.error(codebook.problem(wrong[0], known.direction))))
        if key not in given:
            given[key] = Labels(row, known.text, in_sheet)
        given[key].add(row, marks, invalid=bool(invalid))
    if problems:
        more = [f"... and {wrong_rows - len(problems)} more rows."] if wrong_rows > len(problems) else []
        raise UserError("\n".join(problems + more))
    messages |= {key: _with_labels(messages[key], labels, reading) for key, labels in given.items()}
    in_sheets = [(messages[key], labels) for key, labels in given.items() if labels.in_sheet and not labels.ours]
    refuse_row_numbers([((one.direction, one.group, one.context), labels, one.triples) for one, labels in in_sheets])
    return list(messages.values())


def _with_labels(message: Message, labels: Labels, reading: ReadingConfig) -> Message:
    versions = labels.versions()
    marks = settle(list(versions.values()), message.text, reading.disagreement)
    is_long = len(message.text) > min(LONG, reading.window or LONG)
    return replace(
        message,
        triples=tuple(mark.triple for mark in marks),
        starts=tuple(mark.start for mark in marks) if is_long else (),
        versions=tuple((name, tuple(own)) for name, (_, own) in versions.items()) if len(versions) > 1 else (),
    )


def _labelled(rows: Iterable[Row], reading: ReadingConfig) -> Iterator[Row]:
    """Without the rows of a tool's export that nobody labelled."""
    counts, kept, path = Counter[Unlabelled](), 0, None
    for row in rows:
        state, path = row.cells.get("annotations"), row.path
        if isinstance(state, Unlabelled):
            counts[state] += 1
            if state is Unlabelled.SKIPPED or reading.uncoded == "skip" or not row.text("text").strip():
                continue
            row = replace(row, cells=row.cells | {"annotations": []})
        kept += 1
        yield row
    if count := counts[Unlabelled.SKIPPED]:
        warn_once(f"{path}: {count:,} task(s) that were skipped, rejected or never annotated are left out.")
    if count := counts[Unlabelled.UNCODED]:
        fate = "count as having no triples. If nobody has read them, set `data.uncoded: skip`"
        warn_once(
            f"{path}: {count:,} message(s) without any label {'are left out' if reading.uncoded == 'skip' else fate}."
        )
    if counts and not kept:
        raise UserError(f"{path} has no annotated message. Export it again after annotating.")


def _meet(
    rows: Iterable[Row], messages: Known, group_by: str | None, context: Sequence[str], *, labelled: bool
) -> Iterator[_Met]:
    """Find the message that each row belongs to, adding it to `messages` if it is new."""
    key: object = None
    known: Message | None = None
    blank = 0
    for row in rows:
        message = _read_row(row, group_by, context)
        in_sheet = "Code" in row and ("Span" in row or "Sub-code" in row) and "annotations" not in row
        in_sheet &= not message.query_blocks
        if message.id or not in_sheet:
            key = message.id or len(messages)
        elif known is None or not _continues(known, message, row):
            key = (message.text.strip(), message.direction, message.context) if message.wording else len(messages)
        known = messages.get(key)
        first = known is None
        if known is None:
            known = messages[key] = _start(row, message, len(messages) + 1, group_by, labelled=labelled)
            blank += not (known.text or known.query).strip()
        elif not in_sheet and (not _same_text(known, message) or _contradiction(known, message)):
            raise row.error("an earlier row has the same `id`. Give each message its own.")
        elif column := _contradiction(known, message):
            raise row.error(f"`{column}` differs from an earlier row of the same message. Give each its own `id`.")
        elif not (in_sheet or labelled or annotator_of(row)):
            warn_once(f"{row.path}: rows that repeat an earlier `id` and its message count once.")
        yield _Met(row, key, known, first, in_sheet)
    if blank and not labelled:
        warn_once(f"{row.path}: {blank} of {len(messages)} messages have a blank text.")


def _read_row(row: Row, group_by: str | None, context: Sequence[str]) -> Message:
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
    if absent := [name for name in context if name not in row and not query]:
        raise row.error(f"there is no column `{absent[0]}`, which the prompt's template shows. Add it, even if blank.")
    shown = tuple((name, row.text(name).strip().replace("\r\n", "\n")) for name in context)
    return Message(row.name("id"), text, (), direction, in_blocks(query), group, context=shown)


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
    if message.direction not in (None, above.direction) or _other_context(above, message):
        return False
    return _same_text(above, message) if message.wording else bool(locate(row.text("Span"), above.text))


def _same_text(first: Message, later: Message) -> bool:
    """Up to case, spacing, and the quotes and dashes that a spreadsheet corrects as one types."""
    if (later.text and later.text == first.text) or later.wording == first.wording:
        return True
    found = locate(later.text.strip(), first.text)
    return found is not None and first.text[found[0] : found[1]] == first.text.strip()


def _contradiction(first: Message, later: Message) -> str | None:
    if (later.text or later.query).strip() and not _same_text(first, later):
        return "text"
    if later.direction not in (None, first.direction):
        return "TO_PAT_YN"
    return "data.group_by" if later.group not in ("", first.group) else _other_context(first, later)


def _other_context(first: Message, later: Message) -> str | None:
    """The name of a column that differs. A blank cell is the one above."""
    pairs = zip(first.context, later.context, strict=True)
    return next((name for (name, value), (_, other) in pairs if other not in ("", value)), None)
