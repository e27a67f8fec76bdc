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
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.escape import unescape

from pvminer_fast.annotations.formats.rows import Lost, warn_once
from pvminer_fast.errors import UserError

MAX_UNPACKED_BYTES = 256 << 20
MAX_CELLS = 50_000_000  # under the header, empty ones included
LISTS = "pvminer_labels"  # the hidden sheet behind the drop-downs of a workbook that we write
LAST_ROW = 1 << 20  # Excel's own
_UNCOMPUTED = Lost("a formula without a saved value. Open the workbook in a spreadsheet program, and save it again")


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
        if hidden := sum(sheet not in sheets and sheet.title != LISTS for sheet in book.worksheets):
            warn_once(f"{path}: {hidden} hidden sheet(s) are skipped.")
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state too small a size, which would cut the data off
        yield sheets


def filled_rows(path: Path, sheet: Any, width: int) -> Iterator[tuple[int, list[Any]]]:
    """The number and first `width` cells of each row with a value. A merged cell stands in each row that it covers."""
    markup, last_row = _Markup(sheet), min(LAST_ROW, MAX_CELLS // width)
    held: list[tuple[int, int, Any]] = []  # the column, last row and value of each merged cell that reaches this row
    for number, values in enumerate(sheet.iter_rows(max_col=width, values_only=True), 1):
        if number > last_row:
            raise UserError(f"{path}, row {number}: past the {last_row:,} rows of a sheet this wide. Save it as CSV.")
        lost = [column for column in markup.formulas.get(number, ()) if column < width and values[column] is None]
        if values.count(None) == width and not lost:
            continue
        cells = [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in values]
        for column in lost:
            cells[column] = _UNCOMPUTED
        held = [one for one in held if one[1] >= number]
        for column, _, value in held:
            cells[column] = value
        held += [(column, last, cells[column]) for column, last in markup.merged.get(number, ()) if column < width]
        yield number, cells


class _Markup:
    """What openpyxl leaves out of a streamed sheet's values, read from the sheet's XML."""

    def __init__(self, sheet: Any) -> None:
        self.merged: dict[int, list[tuple[int, int]]] = defaultdict(list)  # column index and last row, by first row
        self.formulas: dict[int, list[int]] = defaultdict(list)  # column indices, by row
        self._row = self._column = 0
        self._in_new_cell = False
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._note
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _note(self, tag: str, attributes: dict[str, str]) -> None:
        match name := tag.rpartition(":")[2]:
            case "row":
                self._row, self._column = int(float(attributes.get("r", self._row + 1))), 0
            case "c":
                self._column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else self._column + 1
            case "f" if self._in_new_cell:
                self.formulas[self._row].append(self._column - 1)
            case "mergeCell":
                column, first, _, last = range_boundaries(attributes["ref"])
                self.merged[first].append((column - 1, last))
        # A cell of type `str` holds a formula's result, even an empty one.
        self._in_new_cell = name == "c" and attributes.get("t") != "str"
