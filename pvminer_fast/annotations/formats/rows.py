"""A row and its cells, whatever held it."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.limits import MAX_CELL_CHARACTERS
from pvminer_fast.errors import UserError

log = logging.getLogger(__name__)
Records = Iterator[tuple[int, Any]]  # each row's number and fields


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A header or label without its case, spaces, hyphens and underscores, however its accents are stored."""
    return re.sub(r"[\s_\-\u2010-\u2014\u200b\ufeff]+", "", unicodedata.normalize("NFC", name)).casefold()


@lru_cache
def warn_once(notice: str) -> None:
    """Say what a reader leaves out. A command may read one file several times."""
    log.warning("%s", notice)


@dataclass(frozen=True, slots=True)
class Lost:
    """A cell whose value a spreadsheet did not keep. It is an error only in a column that is read."""

    problem: str


class Unlabelled(Enum):
    """Stands for a message's annotations in an annotation tool's export."""

    SKIPPED = "skipped"  # the tool says that it was skipped, rejected or never done
    UNCODED = "uncoded"  # it has no label, and the tool does not say whether anyone read it


@dataclass(frozen=True, slots=True)
class Row:
    """One row's cells, looked up by a header in any spelling."""

    path: Path
    number: int  # as an editor or a spreadsheet shows it
    cells: dict[str, Any]
    headers: Iterable[Any] = ()  # of the cells, as they are spelt

    def __contains__(self, column: str) -> bool:
        return fold(column) in self.cells

    def __getitem__(self, column: str) -> Any:
        if isinstance(cell := self.cells.get(fold(column)), Lost):
            raise self.error(f"`{column}` is {cell.problem}.")
        return cell

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, row {self.number}: {problem}")

    def inner(self, value: Any, what: str) -> "Row":
        """An object within a cell, read as a row of its own."""
        if not isinstance(value, dict):
            raise self.error(f"{what} must be an object with named fields.")
        cells = {fold(str(name)): cell for name, cell in value.items()}
        if len(cells) < len(value):
            raise self.error(f"{what} has two fields whose names differ only in case or spacing. Keep one.")
        return Row(self.path, self.number, cells, value)

    def text(self, column: str) -> str:
        """The cell as text: a blank is empty, and a whole number has no decimals."""
        value = self[column]
        if isinstance(value, list | dict | bytes):
            raise self.error(f"`{column}` must be text.")
        if isinstance(value, Decimal) and value == int(value):  # as databases export an id
            value = int(value)
        if isinstance(value, float):
            value = None if value != value else int(value) if value.is_integer() else value
        text = "" if value is None else str(value)
        if len(text) > MAX_CELL_CHARACTERS:
            raise self.error(f"`{column}` has more than {MAX_CELL_CHARACTERS:,} characters. Shorten or split it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error(f"`{column}` holds half of a character, such as a cut emoji. Remove it.") from None
        return text

    def name(self, column: str) -> str:
        """The cell as an id or a group: trimmed, and without the `.0` that pandas gives a whole number."""
        name = self.text(column).strip()
        return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name

    def offset(self, column: str) -> int | None:
        """The cell as a count of characters, if it is one."""
        cell = self.cells.get(fold(column))
        digits = str(cell).strip().removesuffix(".0") if isinstance(cell, int | float | str) else ""
        return int(digits) if digits.isdecimal() and len(digits) < 12 else None

    def parsed(self, column: str) -> Any:
        """The cell's value, read as JSON where it is a string."""
        if not isinstance(self[column], str):
            return self[column]
        try:
            return json.loads(self.text(column))
        except (ValueError, RecursionError):
            raise self.error(f"`{column}` is not valid JSON. Write a list of Code, Sub-code and Span, or [].") from None
