"""A config's split: its rows and messages from one file or several, or from coded segments and their documents."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.conversations import holds_pairs
from pvminer_fast.annotations.formats.rows import Unlabelled, warn_once
from pvminer_fast.annotations.messages import Message, messages_from
from pvminer_fast.annotations.tables import Columns, Row, fold, read_rows
from pvminer_fast.config.sections import DataConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text

_OF_SEGMENTS = {"code", "subcode", "span", "start"}
_LARGEST_DOCUMENT = 4 << 20  # bytes


class Split:
    """Each file is opened now, and read once."""

    def __init__(self, data: DataConfig, name: str) -> None:
        self._data, self._name = data, name
        self._documents = _read_documents(data.documents, data.columns) if data.documents else {}
        columns = Columns(data.columns, "Span" if self._documents else "text", optional=bool(self._documents))
        opened = [(next(rows), rows) for rows in (read_rows(path, columns) for path in data.files(name))]
        self.files: list[Iterable[Row]] = [chain([first], rows) for first, rows in opened]
        self._firsts = [first for first, _ in opened]
        if len(kinds := set(map(holds_pairs, self._firsts))) > 1:
            raise UserError(f"data.{name} has files of pairs and of annotated messages. Give one kind.")
        self.holds_pairs = True in kinds

    @property
    def first_row(self) -> Row:
        """Of the documents if there are any, as they hold what is known of each message."""
        return next(iter(self._documents.values()), self._firsts[0])

    def again(self, **settings: Any) -> Self:
        """For one of several readings, with these settings changed. The rows then stay in memory."""
        self.files = [list(rows) for rows in self.files]
        other = copy(self)
        other._data = self._data.model_copy(update=settings)
        return other

    def messages(self, codebook: Codebook, context: Sequence[str], *, strict: bool = True) -> list[Message]:
        """A later file's message replaces an earlier one with its id and text, as a correction does."""
        found: dict[str, Message] = {}
        data, joins = self._data, [bool(self._documents) and "text" not in first for first in self._firsts]
        for number, (rows, join) in enumerate(zip(self.files, joins, strict=True), 1):
            for one in messages_from(self._joined(rows) if join else rows, codebook, data, context, strict=strict):
                name = next(
                    name
                    for name in (f"{one.id} (file {at})" if at else one.id for at in chain([0], count(number)))
                    if name not in found or found[name].wording == one.wording
                )
                if name in found:
                    warn_once(
                        f"data.{self._name}: a later file's labels replace an earlier one's for the same message."
                    )
                found[name] = replace(one, id=name, place=name) if name != one.id else one
        uncoded = [row for name, row in self._documents.items() if name not in found] if any(joins) else []
        if uncoded and (data.validation or data.test):  # they may be another split's
            warn_once(f"{data.documents}: a split has only the documents that its sheet names.")
        elif uncoded and data.uncoded == "empty":
            empty = (
                replace(row, cells=row.cells | {"annotations": Unlabelled.UNCODED})
                for row in uncoded
                if row.text("text").strip()
            )
            return [*found.values(), *messages_from(empty, codebook, data, context)]
        return list(found.values())

    def _joined(self, segments: Iterable[Row]) -> Iterator[Row]:
        """Each segment's row with its document's cells. Only the first has the text, which can be long."""
        seen, name = set[str](), ""
        for row in segments:
            name = row.name("id") or name
            name = name if name in self._documents else name.removesuffix(".txt")
            if name not in self._documents:
                raise row.error(
                    f"its `id` is blank or names no document of {self._data.documents}. Mend it, or map `id`."
                )
            cells = self._documents[name].cells | ({"text": None} if name in seen else {})
            seen.add(name)
            yield replace(row, cells=row.cells | cells)


def _read_documents(path: Path, names: dict[str, str]) -> dict[str, Row]:
    """By id. In a folder, each text file is a document and its name the id."""
    if path.is_dir() and (files := sorted(path.glob("[!.]*.txt"))):
        texts = ({"id": file.stem, "text": read_text(file, _LARGEST_DOCUMENT)} for file in files)
        return {cells["id"]: Row(path, number, cells) for number, cells in enumerate(texts, 1)}
    found: dict[str, Row] = {}
    for row in read_rows(
        path, Columns({ours: theirs for ours, theirs in names.items() if fold(ours) not in _OF_SEGMENTS}, optional=True)
    ):
        if not row.name("id") or "text" not in row or row.name("id") in found:
            raise row.error("each row of `data.documents` needs an `id` of its own and a `text`. Mend it, or map them.")
        found[row.name("id")] = replace(
            row, cells={name: cell for name, cell in row.cells.items() if name not in {*_OF_SEGMENTS, "annotations"}}
        )
    return found
