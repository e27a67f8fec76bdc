"""The cells of an XLSX file, a row at a time: loaded whole, a small workbook can ask for billions of empty cells."""

import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from xml.parsers import expat

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from pvminer_fast.errors import UserError

MAX_UNPACKED_BYTES = 256 << 20
MAX_CELLS = 50_000_000  # under the header, empty ones included
_LAST_ROW = 1 << 20  # Excel's own


@contextmanager
def visible_sheets(path: Path) -> Iterator[list[Any]]:
    with zipfile.ZipFile(path) as archive:
        if sum(item.file_size for item in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Save it as CSV.")
    with (
        warnings.catch_warnings(action="ignore"),  # about styles and drop-down lists; one about dates quotes the cell
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state too small a size, which would cut the data off
        yield sheets


def filled_rows(path: Path, sheet: Any, width: int) -> Iterator[tuple[int, list[Any]]]:
    """The number and first `width` cells of each row with a value. A merged cell stands in each row that it covers."""
    merged, last_row = _merged_cells(sheet), min(_LAST_ROW, MAX_CELLS // width)
    held: list[tuple[int, int, Any]] = []  # the column, last row and value of each merged cell that reaches this row
    for number, values in enumerate(sheet.iter_rows(max_col=width, values_only=True), 1):
        if number > last_row:
            raise UserError(f"{path}, row {number}: past the {last_row:,} rows of a sheet this wide. Save it as CSV.")
        if values.count(None) == width:
            continue
        cells = [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in values]
        held = [one for one in held if one[1] >= number]
        for column, _, value in held:
            cells[column] = value
        held += [(column, last, cells[column]) for column, last in merged.get(number, ()) if column < width]
        yield number, cells


def _merged_cells(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """The column index and last row of each, by its first row. openpyxl leaves them out of a streamed sheet."""
    merged = defaultdict(list)

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            column, first, _, last = range_boundaries(attributes["ref"])
            merged[first].append((column - 1, last))

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return merged
