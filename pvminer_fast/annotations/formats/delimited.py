"""Rows from CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple, TextIO

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.columns import Columns
from pvminer_fast.annotations.formats.grids import announce_titles, grid_records
from pvminer_fast.annotations.formats.headers import (
    continues_table,
    filled,
    is_header,
    is_misnamed_header,
    names_several,
)
from pvminer_fast.annotations.formats.long_text import open_text
from pvminer_fast.annotations.formats.rows import Records, fold
from pvminer_fast.errors import UserError

_MARKS = ",;\t|"
_NO_MARK = "\x1f"  # for a file of one column, whose commas all belong to the messages
FORMULA = re.compile(r"['\s]*[=+\-@]")
_SENTENCE = re.compile(r"[.?!]\s*$|\S( ++\S++){3}")  # its last mark, or four words


class _Cut(NamedTuple):
    """A row at the top of the file, as one separator would cut it."""

    mark: str
    number: int
    lines: range
    cells: list[str]

    @property
    def spaced(self) -> bool:
        """As in `id, text`, and in any sentence."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def csv_records(path: Path, columns: Columns) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    with open_text(path) as stream:
        tops = {mark: _top(stream, mark, columns) for mark in _MARKS}
        header = _find_header(path, list(tops.values()), columns)
        announce_titles(path, [cut.cells for cut in tops[header.mark][: header.number - 1]])
        rows = _rows(path, stream, header)
        _, names = next(rows)
        if fold("format_version") in map(fold, names):  # we wrote it
            names, rows = (
                list(map(_unguarded, names)),
                ((number, list(map(_unguarded, cells))) for number, cells in rows),
            )
        yield from grid_records(path, names, rows)


def guarded(cell: str) -> str:
    """So that a spreadsheet takes it for text, and `csv_records` gives it back as it was."""
    return "'" + cell if FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _top(stream: TextIO, mark: str, columns: Columns) -> list[_Cut]:
    stream.seek(0)
    reader, cuts, start = csv.reader(stream, delimiter=mark), [], 0
    with suppress(csv.Error):  # under the wrong separator, a quote can open a cell that never ends
        for number, cells in enumerate(islice(reader, limits.MAX_TITLE_ROWS), 1):
            named = [columns.for_header(cell.replace('"', "")) for cell in cells]
            cuts.append(_Cut(mark, number, range(start, reader.line_num), named))
            start = reader.line_num
    return cuts


def _find_header(path: Path, tops: list[list[_Cut]], columns: Columns) -> _Cut:
    """The first line that names a column of ours and is no message, cut by the separator that gives it most cells."""
    cuts = sorted(
        (cut for top in tops for cut in top if filled(cut.cells)), key=lambda cut: (cut.lines[0], -len(cut.cells))
    )
    in_tables = [
        cut
        for top in tops
        for above, cut in pairwise(top)
        if above.spaced == cut.spaced and continues_table(above.cells, cut.cells)
    ]
    typed, misnamed = None, False
    for cut in cuts:
        misnamed |= is_misnamed_header(cut.cells)
        if not is_header(cut.cells):
            continue
        row_by = {row.mark for row in in_tables if cut.lines[0] in row.lines}
        if names_several(cut.cells):
            if row_by <= {cut.mark}:
                return cut
        elif not (row_by or misnamed or cut.spaced):
            return cut
        elif cut.lines[0] == cuts[0].lines[0] and not any(map(_SENTENCE.search, cut.cells)):
            typed = typed or cut  # `patient, text` could as well be a title, so any other header comes first
    if typed is None:
        raise columns.no_header(path)
    return typed


def _rows(path: Path, stream: TextIO, header: _Cut) -> Iterator[tuple[int, list[str]]]:
    """The header, and the rows under it."""
    stream.seek(0)
    mark = header.mark if len(header.cells) > 1 else _NO_MARK
    lines = islice(stream, header.lines[0], None)
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=header.spaced, strict=True)
    start = header.lines[0] + 1
    try:
        for number, cells in enumerate(reader, header.number):
            end = header.lines[0] + reader.line_num
            if end > start and _swallows_rows(cells, mark, len(header.cells)):
                raise UserError(
                    f"{path}, line {start}: a quote opens a cell that runs to line {end}, over lines that look like "
                    "rows. Put a message that has quotes between quotes and double its own, or save the file as .xlsx."
                )
            yield number, cells
            start = end + 1
    except csv.Error as error:
        remedy = "Look for a quote that is never closed, or a cell that is too long"
        raise UserError(f"{path}, line {start}: {error}. {remedy}.") from None


def _swallows_rows(cells: list[str], mark: str, width: int) -> bool:
    """Whether each line of a quoted cell would be a row by itself, as when one stray quote is closed by another."""
    # A separator that a sentence or a number could hold is no sign of a row.
    unlike_prose = re.compile(rf"{re.escape(mark)}(?! |(?<=\d,)\d)")
    first, *others = (unlike_prose.split(line) for line in mark.join(cells).split("\n") if line)
    if width == 1 or not others or len(first) < width:
        return False
    if width > 2 or mark == "\t":
        return all(len(line) >= width for line in others)
    return all(len(line) >= width and _shape(line[0]) == _shape(cells[0]) for line in others)


def _shape(name: str) -> str:
    """What ids of one series share."""
    return re.sub(r"\w+", lambda word: word[0] if word[0].isalpha() else "0", name)
