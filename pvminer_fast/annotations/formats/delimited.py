"""Rows from CSV and TSV."""

import csv
import io
from itertools import islice
from pathlib import Path

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.grids import grid_records, is_header, no_header
from pvminer_fast.annotations.formats.rows import Records
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text


def csv_records(path: Path) -> Records:
    stream = io.StringIO(read_text(path, limits.MAX_WHOLE_BYTES), newline=None)
    top = list(islice(stream, limits.MAX_TITLE_ROWS))
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    stream.seek(0)
    # The separator is the one that cuts a header into most cells.
    headers = [(cells, mark) for line in top for mark in ",;\t|" if is_header(cells := _cut(line, mark))]
    if not headers:
        raise no_header(path)
    header, mark = max(headers[:4], key=lambda found: len(found[0]))
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # as in `id, text`
    reader = csv.reader(stream, delimiter=mark, skipinitialspace=spaced, strict=True)
    try:
        yield from grid_records(path, enumerate(reader, 1))
    except csv.Error as error:
        remedy = "Look for a quote that is never closed, or a cell that is too long"
        raise UserError(f"{path}, line {reader.line_num}: {error}. {remedy}.") from None


def _cut(line: str, mark: str) -> list[str]:
    return [cell.replace('"', "") for cell in line.split(mark)]
