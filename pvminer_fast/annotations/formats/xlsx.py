"""Rows from the one sheet of a workbook that holds data."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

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
from pvminer_fast.annotations.formats.rows import Records, warn_once
from pvminer_fast.errors import UserError

_Top = list[Sequence[Any]]  # a sheet's first rows


def xlsx_records(path: Path, columns: Columns) -> Records:
    from pvminer_fast.annotations.workbooks import filled_rows, visible_sheets

    with (
        limits.refusing_damage(path, "a workbook. Save it as .xlsx without a password"),
        visible_sheets(path) as sheets,
    ):
        tops = [list(sheet.iter_rows(max_row=limits.MAX_TITLE_ROWS, values_only=True)) for sheet in sheets]
        named: list[_Top] = [[list(map(columns.for_header, cells)) for cells in top] for top in tops]
        chosen, number = _choose_sheet(path, named, columns)
        *above, header = tops[chosen][:number]
        announce_titles(path, above)
        width = max(column for column, name in enumerate(header, 1) if name is not None)
        lines = (line for line in filled_rows(path, sheets[chosen], width) if line[0] > number)
        records = list(grid_records(path, header[:width], lines))
    yield from records


def _choose_sheet(path: Path, tops: list[_Top], columns: Columns) -> tuple[int, int]:
    """Its index, and the number of its header's row. Sheets are counted in messages, as a name could be a patient's."""
    headed = {
        at: numbers[0]
        for at, top in enumerate(tops)
        if (numbers := [number for number, cells in _first_lines(top) if is_header(cells)])
    }
    legends = {at for at, top in enumerate(tops) if _is_legend(top)}
    found = [at for at in headed if at not in legends] or list(headed)
    if not found:
        raise columns.no_header(path)
    if len(found) > 1:
        raise UserError(f"{path} has {len(found)} sheets of data. Keep one in each workbook, or hide the others.")
    skipped = [at for at, top in enumerate(tops) if at != found[0] and any(map(filled, top))]
    for at in skipped:
        if at not in legends and any(is_misnamed_header(cells) for _, cells in _first_lines(tops[at])):
            raise UserError(
                f"{path}: sheet {at + 1} seems to hold messages, but has no `text` column. "
                f"Move its rows to sheet {found[0] + 1}, or hide it."
            )
    for at in skipped:
        warn_once(
            f"{path}: only sheet {found[0] + 1} is read. "
            f"Sheet {at + 1} has no header with a `text` column, or is a legend."
        )
    return found[0], headed[found[0]]


def _is_legend(top: _Top) -> bool:
    """A legend lists the columns' names downwards."""
    return any(is_header(column) and names_several(column) for column in zip_longest(*top))


def _first_lines(top: _Top) -> Iterator[tuple[int, Sequence[Any]]]:
    """The numbered rows that could start a table."""
    for number, (above, cells) in enumerate(pairwise([(), *top]), 1):
        if names_several(cells) or not continues_table(above, cells):
            yield number, cells
