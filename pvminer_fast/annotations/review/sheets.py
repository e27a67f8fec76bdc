"""A review table as a workbook or a CSV file. Whatever a user's text starts with, a spreadsheet takes it for text."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import date, time
from typing import Any

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.formats.delimited import FORMULA, guarded
from pvminer_fast.annotations.review.items import FIRST_COLUMNS, Item
from pvminer_fast.annotations.review.table import lines
from pvminer_fast.errors import UserError

_LONGEST_CELL, _SPARE_ROWS = 32_767, 10_000  # Excel's limit, and the rows that a reviewer may add with drop-downs
_WIDTHS = {"text": 70, "Code": 26, "Sub-code": 26, "Span": 45, "problems": 20}
_USE_CSV = "Write a .csv file instead."


def as_csv(items: Sequence[Item], codebook: Codebook) -> Iterator[bytes]:
    """With the byte-order mark by which Excel knows UTF-8."""
    yield "\ufeff".encode()
    for line in lines(items):
        csv.writer(text := io.StringIO()).writerow(guarded(cell) if isinstance(cell, str) else cell for cell in line)
        yield text.getvalue().encode(errors="backslashreplace")


def as_workbook(items: Sequence[Item], codebook: Codebook) -> Iterator[bytes]:
    """It is built in memory, so that no text passes through a temporary file."""
    from xlsxwriter import Workbook

    from pvminer_fast.annotations.workbooks import LAST_ROW, LISTS

    with Workbook(contents := io.BytesIO(), {"in_memory": True, "remove_timezone": True}) as book:
        sheet, plain = book.add_worksheet("review"), {"valign": "top"}
        styles = {
            "header": {"bold": True},
            "text": plain | {"text_wrap": True},
            "guarded": plain | {"text_wrap": True, "quote_prefix": True},
            "number": plain,
            "date": plain | {"num_format": "yyyy-mm-dd hh:mm:ss"},
        }
        formats = {name: book.add_format(style) for name, style in styles.items()}
        for number, line in enumerate(lines(items)):
            if number >= LAST_ROW:
                raise UserError(f"A workbook has room for {LAST_ROW:,} rows, and these triples need more. {_USE_CSV}")
            for column, cell in enumerate(line):
                _write_cell(sheet, (number, column), cell, formats)
            if not number:
                for column, name in enumerate(line):
                    sheet.set_column(column, column, _WIDTHS.get(name, 14))
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, number, len(line) - 1)
        _add_drop_downs(sheet, book.add_worksheet(LISTS), codebook, min(LAST_ROW - 1, number + _SPARE_ROWS))
    yield contents.getvalue()


def _write_cell(sheet: Any, place: tuple[int, int], cell: Any, formats: dict[str, Any]) -> None:
    if cell is None or cell != cell:
        return
    if isinstance(cell, date | time) and getattr(cell, "year", 1900) >= 1900:
        sheet.write_datetime(*place, cell, formats["date"])
    elif isinstance(cell, int | float) and abs(cell) < 1e15:  # a spreadsheet keeps 15 digits
        sheet.write(*place, cell, formats["number"])
    elif len(text := str(cell).encode(errors="backslashreplace").decode()) > _LONGEST_CELL:
        raise UserError(f"A workbook's cell has room for {_LONGEST_CELL:,} characters, and one needs more. {_USE_CSV}")
    else:
        style = formats["guarded" if FORMULA.match(text) else "text" if place[0] else "header"]
        # XlsxWriter takes a string between these tags for its own markup.
        if text.startswith("<r>") and text.endswith("</r>"):
            sheet.write_rich_string(*place, text[0], text[1], text[2:], style)
        else:
            sheet.write_string(*place, text, style)


def _add_drop_downs(sheet: Any, lists: Any, codebook: Codebook, last: int) -> None:
    """A row's Sub-codes are those of its Code. The hidden sheet has the Codes, and then each pair of labels."""
    pairs = [(code, sub_code) for code in codebook.codes for sub_code in codebook.sub_codes_of(code)]
    for column, names in enumerate([codebook.codes, *zip(*pairs, strict=True)]):
        for number, name in enumerate(names):
            lists.write_string(number, column, name)
    lists.hide()
    code, owners = FIRST_COLUMNS.index("Code"), f"{lists.name}!$B$1:$B${len(pairs)}"
    chosen = f"${chr(ord('A') + code)}2"
    of_code = f"OFFSET({lists.name}!$C$1,MATCH({chosen},{owners},0)-1,0,COUNTIF({owners},{chosen}),1)"
    for column, source in enumerate([f"{lists.name}!$A$1:$A${len(codebook.codes)}", of_code], code):
        sheet.data_validation(1, column, last, column, {"validate": "list", "source": f"={source}"})
