"""Rows from JSON Lines, JSON, CSV, XLSX, Parquet or a `datasets` folder. Nothing is cached and nothing is sent."""

import csv
import io
import json
import re
import unicodedata
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pydantic_core

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version
from pvminer_fast.files.text_files import read_text

DATA_FOLDER = Path(__file__).with_name("data")
FORMAT_VERSION = 1  # of the rows that we write: messages, pairs and predictions
MAX_FILE_BYTES = 16 << 30  # unpacked
MAX_WHOLE_BYTES = 4 << 30  # of CSV and JSON, which are decoded in one piece
STREAM_BYTES = 128 << 20  # a larger JSON Lines file is read a line at a time
MAX_ROW_BYTES = 16 << 20
MAX_ROWS = 10_000_000
MAX_CELL_CHARACTERS = 1_000_000
_MAX_TITLE_ROWS = 50
_KEY_COLUMNS = {"text", "query", "prompt", "chosen", "output"}  # each layout has one of these
_VALUE_START = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have a byte-order mark at each joint

Records = Iterator[tuple[int, Any]]


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A header or label without its case, spaces, hyphens and underscores, however its accents are stored."""
    return re.sub(r"[\s_\-\u2010-\u2014\u200b\ufeff]+", "", unicodedata.normalize("NFC", name)).casefold()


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
        if isinstance(value, Decimal) and value == int(value):  # as databases export an id
            value = int(value)
        if isinstance(value, float):
            value = None if value != value else int(value) if value.is_integer() else value
        text = "" if value is None else str(value)
        if len(text) > MAX_CELL_CHARACTERS:
            raise self.error(f"`{column}` has more than {MAX_CELL_CHARACTERS:,} characters. Shorten or split it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error(f"`{column}` holds half of a character, such as a cut emoji. Remove it.") from None
        return text

    def name(self, column: str) -> str:
        """The cell as an id or a group: trimmed, and without the `.0` that pandas gives a whole number."""
        name = self.text(column).strip()
        return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name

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


def read_rows(source: str | Path) -> Iterator[Row]:
    """Every row that is not empty. There is at least one."""
    path = resolve(source)
    if not path.exists():
        raise UserError(f"{path}: no such file. Check the path.")
    reader = _dataset if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"{path}: unknown file type. Use {', '.join(_READERS)} or a folder saved by `datasets`.")
    if sum(file.stat().st_size for file in (path.rglob("*.arrow") if path.is_dir() else [path])) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Split it.")
    empty = True
    for number, record in reader(path):
        row = Row(path, number, {}).inner(record, "a row")
        if number > MAX_ROWS:
            raise _too_many_rows(path)
        if any(cell is not None and cell != "" for cell in row.cells.values()):
            if version := re.fullmatch(r"\d{1,9}", row.name("format_version")):
                check_version(path, int(version[0]), FORMAT_VERSION)
            empty = False
            yield row
    if empty:
        raise UserError(f"{path} has no rows.")


def _too_many_rows(path: Path) -> UserError:
    return UserError(f"{path}, row {MAX_ROWS + 1}: a file may have {MAX_ROWS:,} rows. Split it.")


def _row_too_long(path: Path, number: int) -> UserError:
    return UserError(f"{path}, row {number}: longer than {MAX_ROW_BYTES >> 20} MiB. Shorten or split it.")


def _json(path: Path) -> Records:
    """One list of rows, or rows one after another; files of either kind go by either name."""
    text, decoder = read_text(path, MAX_WHOLE_BYTES), json.JSONDecoder()
    end = counted = 0
    line = 1
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, row {line}: not valid JSON ({error}). Mend it.") from None
        except (RecursionError, ValueError):
            raise UserError(f"{path}, row {line}: nested too deeply, or a number is too long. Mend it.") from None
        yield from enumerate(value, 1) if isinstance(value, list) else [(line, value)]


def _json_lines(path: Path) -> Records:
    return _json(path) if path.stat().st_size <= STREAM_BYTES else _streamed(path)


def _streamed(path: Path) -> Records:
    with path.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise _row_too_long(path, number)
            if line := line.removeprefix(BOM_UTF8).strip():
                try:
                    # `json` grows each long string in steps, which leaves a hole of that size in the heap.
                    yield number, pydantic_core.from_json(line, cache_strings="keys")
                except ValueError as error:
                    remedy = f"A JSON Lines file over {STREAM_BYTES >> 20} MiB must be UTF-8, with a row on each line"
                    raise UserError(f"{path}, row {number}: not valid JSON ({error}). {remedy}.") from None


def _is_header(cells: Iterable[Any]) -> bool:
    return any(isinstance(cell, str) and len(cell) < 50 and fold(cell) in _KEY_COLUMNS for cell in cells)


def _no_header(path: Path) -> UserError:
    return UserError(f"{path} has no header with a `text`, `query`, `prompt` or `output` column. Name the columns.")


def _column_names(path: Path, header: Iterable[Any]) -> list[str]:
    names = [fold(str(cell or "")) for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}: two columns are named `{twice[0]}`. Rename or remove one.")
    return names


def _grid(path: Path, numbered: Iterator[tuple[int, Sequence[Any]]]) -> Records:
    """The rows under the header, which titles may precede."""
    header = next((cells for _, cells in islice(numbered, _MAX_TITLE_ROWS) if _is_header(cells)), None)
    if header is None:
        raise _no_header(path)
    names = _column_names(path, header)
    for number, cells in numbered:
        if any(str(cell).strip() for cell in cells[len(names) :]):
            raise UserError(f"{path}, row {number}: more cells than headers. Quote text that holds the separator.")
        if any(cell is not None and str(cell).strip() for cell in cells) and list(cells) != list(header):
            padded = [*cells, *[None] * (len(names) - len(cells))]
            yield number, {name: cell for name, cell in zip(names, padded, strict=False) if name}


def _csv(path: Path) -> Records:
    stream = io.StringIO(read_text(path, MAX_WHOLE_BYTES), newline=None)
    top = list(islice(stream, _MAX_TITLE_ROWS))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    stream.seek(0)
    # The separator is the one that cuts a header into most cells.
    headers = [(cells, mark) for line in top for mark in ",;\t|" if _is_header(cells := _cut(line, mark))]
    if not headers:
        raise _no_header(path)
    header, mark = max(headers[:4], key=lambda found: len(found[0]))
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # as in `id, text`
    reader = csv.reader(stream, delimiter=mark, skipinitialspace=spaced, strict=True)
    try:
        yield from _grid(path, enumerate(reader, 1))
    except csv.Error as error:
        remedy = "Look for a quote that is never closed, or a cell that is too long"
        raise UserError(f"{path}, line {reader.line_num}: {error}. {remedy}.") from None


def _cut(line: str, mark: str) -> list[str]:
    return [cell.replace('"', "") for cell in line.split(mark)]


@contextmanager
def _refusing_damage(path: Path, remedy: str) -> Iterator[None]:
    """The libraries of binary formats raise errors of every type on a damaged file, and some quote its contents."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception:
        raise UserError(f"{path} cannot be opened as {remedy}.") from None


def _xlsx(path: Path) -> Records:
    from pvminer_fast.annotations.workbooks import filled_rows, visible_sheets

    with _refusing_damage(path, "a workbook. Save it as .xlsx without a password"), visible_sheets(path) as sheets:
        tops = ((sheet, sheet.iter_rows(max_row=_MAX_TITLE_ROWS, values_only=True)) for sheet in sheets)
        found = [(sheet, header) for sheet, top in tops if (header := next(filter(_is_header, top), None))]
        if not found:
            raise _no_header(path)
        if len(found) > 1:
            raise UserError(f"{path} has {len(found)} sheets of data. Keep one in each workbook, or hide the others.")
        ((sheet, header),) = found
        width = max(column for column, name in enumerate(header, 1) if name is not None)
        records = list(_grid(path, filled_rows(path, sheet, width)))
    yield from records


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    with _refusing_damage(path, "Parquet. Write it again"):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        _column_names(path, file.schema_arrow.names)
        if file.metadata.num_rows > MAX_ROWS:
            raise _too_many_rows(path)
        # Repeated values are stored once, so the file's own figures are only a floor. Measure before keeping anything.
        rows = size = 0
        for batch in _batches(path, file):
            rows, size = rows + len(batch), size + batch.nbytes
            if size > MAX_FILE_BYTES:
                raise UserError(f"{path}, row {rows}: unpacks to more than {MAX_FILE_BYTES >> 30} GiB. Split the file.")
        yield from enumerate((row for batch in _batches(path, file) for row in batch.to_pylist()), 1)


def _batches(path: Path, file: Any) -> Iterator[Any]:
    """A Parquet file's rows, as many at once as stay small even if each repeats its group's largest value."""
    first = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)  # its `column` aborts the process on some damaged files
        if group.total_byte_size > MAX_ROW_BYTES * max(1, group.num_rows):
            raise _row_too_long(path, first)
        at_once = max(4, min(1024, (128 << 20) // (group.total_byte_size + 1)))
        for batch in file.iter_batches(at_once, [index], use_threads=False):
            if batch.nbytes > MAX_ROW_BYTES * len(batch):
                raise _row_too_long(path, first)
            yield batch
            first += len(batch)


def _dataset(path: Path) -> Records:
    import datasets

    with _refusing_damage(path, "a folder saved by `datasets`. Name a file in it, or save it again"):
        saved = datasets.load_from_disk(str(path))
        if isinstance(saved, datasets.DatasetDict):
            if len(saved) > 1:
                raise UserError(f"{path} holds several splits. Name one, such as {path / next(iter(saved))}.")
            (saved,) = saved.values()
        yield from enumerate(saved.with_format(None), 1)


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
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
