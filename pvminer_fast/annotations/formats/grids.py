"""Rows from lines of cells under a header."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.rows import Records, fold
from pvminer_fast.errors import UserError

KEY_COLUMNS = {"text", "query", "prompt", "chosen", "output"}  # each layout has one of these


def is_header(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) and len(cell) < 50 and fold(cell) in KEY_COLUMNS for cell in cells)


def no_header(path: Path) -> UserError:
    return UserError(f"{path} has no header with a `text`, `query`, `prompt` or `output` column. Name the columns.")


def column_names(path: Path, header: Iterable[Any]) -> list[str]:
    names = [fold(str(cell or "")) for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}: two columns are named `{twice[0]}`. Rename or remove one.")
    return names


def grid_records(path: Path, numbered: Iterator[tuple[int, Sequence[Any]]]) -> Records:
    """The rows under the header, which titles may precede."""
    header = next((cells for _, cells in islice(numbered, limits.MAX_TITLE_ROWS) if is_header(cells)), None)
    if header is None:
        raise no_header(path)
    names = column_names(path, header)
    for number, cells in numbered:
        if any(str(cell).strip() for cell in cells[len(names) :]):
            raise UserError(f"{path}, row {number}: more cells than headers. Quote text that holds the separator.")
        blank_cell = len(cells) == len(names) == 1  # `""` in a file of one column, where an empty line has no cells
        if (blank_cell or any(cell is not None and str(cell).strip() for cell in cells)) and list(cells) != list(
            header
        ):
            padded = [*cells, *[None] * (len(names) - len(cells))]
            yield number, {name: cell for name, cell in zip(names, padded, strict=False) if name}
