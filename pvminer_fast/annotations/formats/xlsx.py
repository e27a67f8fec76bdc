"""Rows from the one sheet of a workbook that holds data."""

from pathlib import Path

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.grids import grid_records, is_header, no_header
from pvminer_fast.annotations.formats.limits import refusing_damage
from pvminer_fast.annotations.formats.rows import Records
from pvminer_fast.errors import UserError


def xlsx_records(path: Path) -> Records:
    from pvminer_fast.annotations.workbooks import filled_rows, visible_sheets

    with refusing_damage(path, "a workbook. Save it as .xlsx without a password"), visible_sheets(path) as sheets:
        tops = ((sheet, sheet.iter_rows(max_row=limits.MAX_TITLE_ROWS, values_only=True)) for sheet in sheets)
        found = [(sheet, header) for sheet, top in tops if (header := next(filter(is_header, top), None))]
        if not found:
            raise no_header(path)
        if len(found) > 1:
            raise UserError(f"{path} has {len(found)} sheets of data. Keep one in each workbook, or hide the others.")
        ((sheet, header),) = found
        width = max(column for column, name in enumerate(header, 1) if name is not None)
        records = list(grid_records(path, filled_rows(path, sheet, width)))
    yield from records
