"""Rows from the lines of cells under a header, as a CSV file and a workbook both hold them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.headers import column_names, filled
from pvminer_fast.annotations.formats.rows import Lost, Records, warn_once
from pvminer_fast.errors import UserError

_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


def announce_titles(path: Path, above: Sequence[Sequence[Any]]) -> None:
    """Sorting a sheet can move messages above its header."""
    if any(map(filled, above)):
        warn_once(f"{path}: the header is row {len(above) + 1}, and what stands above it is skipped.")


def grid_records(path: Path, header: Sequence[Any], lines: Iterable[tuple[int, Sequence[Any]]]) -> Records:
    names = column_names(path, header)
    for number, cells in lines:
        if filled(cells[len(names) :]):
            raise UserError(f"{path}, row {number}: more cells than headers. Quote text that holds the separator.")
        if list(cells) == list(header):
            if len(names) == 1:  # it could be a message
                warn_once(f"{path}: a row that repeats the header is skipped.")
        elif filled(cells) or (len(names) == 1 and cells == [""]):  # an empty line has no cell, and `""` has one
            padded = [*cells, *[None] * (len(names) - len(cells))]
            yield (
                number,
                {str(own): _cell(name, cell) for own, name, cell in zip(header, names, padded, strict=False) if name},
            )


def _cell(name: str, cell: Any) -> Any:
    """A look-up gives #N/A for a Code that has no Sub-codes, and the codebook tells whether one is missing."""
    if cell in _ERRORS and (name, cell) != ("subcode", "#N/A"):
        return Lost(f"the spreadsheet error `{cell}`. Type the value again, or clear the cell")
    return cell
