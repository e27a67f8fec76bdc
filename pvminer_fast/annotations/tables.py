"""Rows from JSON Lines, JSON, CSV, XLSX, Parquet or a `datasets` folder. Nothing is cached and nothing is sent."""

import csv
import io
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from pvminer_fast.errors import UserError
from pvminer_fast.storage import check_version

DATA_FOLDER = Path(__file__).with_name("data")
FORMAT_VERSION = 1  # of the rows that we write: messages, pairs and predictions
MAX_FILE_BYTES = 4 << 30
MAX_WORKBOOK_BYTES = 256 << 20  # unpacked; a workbook takes many times that in memory
MAX_CELL_CHARACTERS = 1_000_000
_MAX_TITLE_ROWS = 50
_KEY_COLUMNS = {"text", "query", "prompt", "chosen", "output"}  # each layout has one of these

Records = Iterator[tuple[int, Any]]


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A header or label without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\u2010-\u2014\u200b\ufeff]+", "", name).casefold()


@dataclass(frozen=True, slots=True)
class Row:
    """One row's cells, looked up by a header in any spelling."""

    path: Path
    number: int  # as an editor or a spreadsheet shows it
    cells: dict[str, Any]

    def __contains__(self, column: str) -> bool:
        return fold(column) in self.cells

    def __getitem__(self, column: str) -> Any:
        return self.cells.get(fold(column))

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, row {self.number}: {problem}")

    def inner(self, value: Any, what: str) -> "Row":
        """An object within a cell, read as a row of its own."""
        if not isinstance(value, dict):
            raise self.error(f"{what} must be an object with named fields.")
        cells = {fold(str(name)): cell for name, cell in value.items()}
        if len(cells) < len(value):
            raise self.error(f"{what} has two fields whose names differ only in case or spacing. Keep one.")
        return Row(self.path, self.number, cells)

    def text(self, column: str) -> str:
        """The cell as text: a blank is empty, and a whole number has no decimals."""
        value = self[column]
        if isinstance(value, list | dict | bytes):
            raise self.error(f"`{column}` must be text.")
        if isinstance(value, float):
            value = None if value != value else int(value) if value.is_integer() else value
        text = "" if value is None else str(value)
        if len(text) > MAX_CELL_CHARACTERS:
            raise self.error(f"`{column}` has more than {MAX_CELL_CHARACTERS:,} characters. Shorten or split it.")
        if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
            raise self.error(f"`{column}` holds half of a character, such as a cut emoji. Remove it.")
        return text

    def name(self, column: str) -> str:
        """The cell as an id or a group: trimmed, and without the `.0` that pandas gives a whole number."""
        return re.sub(r"^(\d+)\.0$", r"\1", self.text(column).strip())

    def parsed(self, column: str) -> Any:
        """The cell's value, read as JSON where it is a string."""
        if not isinstance(self[column], str):
            return self[column]
        try:
            return json.loads(self.text(column))
        except (ValueError, RecursionError):
            raise self.error(f"`{column}` is not valid JSON. Write a list of Code, Sub-code and Span, or [].") from None


def resolve(path: str | Path) -> Path:
    """The file behind a data path. `sample` names the shipped, model-labelled messages."""
    return DATA_FOLDER / "sample.jsonl" if str(path) == "sample" else Path(path).expanduser()


def read_text(path: Path) -> str:
    encodings = ["utf_8", "utf_16", "cp1252"]
    try:
        found = charset_normalizer.from_bytes(
            path.read_bytes(), threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
        )
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    if not found:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # The first encoding that fits, not the library's likeliest: it takes UTF-8 with a few symbols for Windows-1252.
    return str(min(found, key=lambda match: min(map(encodings.index, match.could_be_from_charset))))


def read_rows(source: str | Path) -> Iterator[Row]:
    """Every row that is not empty. There is at least one."""
    path = resolve(source)
    if not path.exists():
        raise UserError(f"{path}: no such file. Check the path.")
    reader = _dataset if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: unknown file type. Use {', '.join(_READERS)} or a folder saved by `datasets`.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Split it.")
    empty = True
    for number, record in reader(path):
        row = Row(path, number, {}).inner(record, "a row")
        if any(cell is not None and cell != "" for cell in row.cells.values()):
            if isinstance(version := row["format_version"], int):
                check_version(path, version, FORMAT_VERSION)
            empty = False
            yield row
    if empty:
        raise UserError(f"{path} has no rows.")


def _json(path: Path) -> Records:
    """One list of rows, or rows one after another; files of either kind go by either name."""
    text, decoder, start = read_text(path), json.JSONDecoder(), re.compile(r"\S")
    end = counted = 0
    line = 1
    while found := start.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, row {line}: not valid JSON ({error}). Mend it.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{path}, row {line}: nested too deeply, or a number is too long. Mend it.") from None
        yield from enumerate(value, 1) if isinstance(value, list) else [(line, value)]


def _is_header(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) and len(cell) < 50 and fold(cell) in _KEY_COLUMNS for cell in cells)


def _no_header(path: Path) -> UserError:
    return UserError(f"{path} has no header with a `text`, `query`, `prompt` or `output` column. Name the columns.")


def _grid(path: Path, lines: Iterable[Sequence[Any]]) -> Records:
    """The rows under the header, which titles may precede."""
    numbered = enumerate(lines, 1)
    header = next((cells for _, cells in islice(numbered, _MAX_TITLE_ROWS) if _is_header(cells)), None)
    if header is None:
        raise _no_header(path)
    names = [fold(str(cell or "")) for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{path}: two columns are named `{twice[0]}`. Rename or remove one.")
    for number, cells in numbered:
        if any(str(cell).strip() for cell in cells[len(names) :]):
            raise UserError(f"{path}, row {number}: more cells than headers. Quote text that holds the separator.")
        if any(cell is not None and str(cell).strip() for cell in cells) and list(cells) != list(header):
            padded = [*cells, *[None] * (len(names) - len(cells))]
            yield number, {name: cell for name, cell in zip(names, padded, strict=False) if name}


def _csv(path: Path) -> Records:
    stream = io.StringIO(read_text(path), newline=None)
    top = list(islice(stream, _MAX_TITLE_ROWS))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    stream.seek(0)
    # The separator is the one that cuts a header into most cells.
    headers = [(len(cells), mark) for line in top for mark in ",;\t|" if _is_header(cells := _cut(line, mark))]
    if not headers:
        raise _no_header(path)
    reader = csv.reader(stream, delimiter=max(headers[:4], key=lambda header: header[0])[1], strict=True)
    try:
        yield from _grid(path, reader)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Look for a quote that is never closed.") from None


def _cut(line: str, mark: str) -> list[str]:
    return [cell.strip('" \n') for cell in line.split(mark)]


def _xlsx(path: Path) -> Records:
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and drop-down lists, which we do not read
            book = openpyxl.load_workbook(path, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError):
        raise UserError(f"{path} cannot be opened as a workbook. Save it as .xlsx without a password.") from None
    sheets = [
        sheet
        for sheet in book.worksheets
        if sheet.sheet_state == "visible" and any(map(_is_header, islice(sheet.values, _MAX_TITLE_ROWS)))
    ]
    if not sheets:
        raise _no_header(path)
    if len(sheets) > 1:
        raise UserError(f"{path} has {len(sheets)} sheets of data. Keep one in each workbook, or hide the others.")
    lines = [
        [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in cells]
        for cells in sheets[0].values
    ]
    for merged in sheets[0].merged_cells.ranges:
        for cells in lines[merged.min_row : merged.max_row]:
            cells[merged.min_col - 1] = lines[merged.min_row - 1][merged.min_col - 1]
    yield from _grid(path, lines)


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError):
        raise UserError(f"{path} cannot be opened as Parquet. Write it again.") from None


def _dataset(path: Path) -> Records:
    import datasets

    try:
        saved = datasets.load_from_disk(str(path))
    except FileNotFoundError:
        raise UserError(f"{path} is a folder, but not one saved by `datasets`. Name a file in it.") from None
    if isinstance(saved, datasets.DatasetDict):
        if len(saved) > 1:
            raise UserError(f"{path} holds several splits. Name one, such as {path / next(iter(saved))}.")
        (saved,) = saved.values()
    yield from enumerate(saved.with_format(None), 1)


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".txt": _csv,
    ".xlsx": _xlsx,
    ".parquet": _parquet,
}


def json_line(record: dict[str, Any]) -> bytes:
    """A row of a file that we write. Half characters in a model's reply stay JSON escapes."""
    line = json.dumps(record | {"format_version": FORMAT_VERSION}, ensure_ascii=False)
    return line.encode(errors="backslashreplace") + b"\n"
