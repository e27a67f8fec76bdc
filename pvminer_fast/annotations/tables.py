"""Rows from a file, a `datasets` folder or a program's memory. Nothing is cached and nothing is sent."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.arrow import dataset_records, parquet_records
from pvminer_fast.annotations.formats.columns import Columns
from pvminer_fast.annotations.formats.delimited import csv_records
from pvminer_fast.annotations.formats.excerpts import with_whole_documents
from pvminer_fast.annotations.formats.json_text import json_lines_records, json_records
from pvminer_fast.annotations.formats.memory import GIVEN, memory_records
from pvminer_fast.annotations.formats.rows import Records, Row, fold
from pvminer_fast.annotations.formats.xlsx import xlsx_records
from pvminer_fast.annotations.tools import from_exports, project_records
from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version

__all__ = [
    "DATA_FOLDER",
    "FORMAT_VERSION",
    "Columns",
    "Data",
    "Row",
    "fold",
    "json_line",
    "read_rows",
    "resolve",
    "source_of",
]

type Data = str | PathLike[str] | Iterable[Any]  # a path; or texts, dict rows, a DataFrame, a Series or a Dataset

DATA_FOLDER = Path(__file__).with_name("data")
FORMAT_VERSION = 1  # of the rows that we write: messages, pairs and predictions
_SHEETS = {".csv": csv_records, ".tsv": csv_records, ".txt": csv_records, ".xlsx": xlsx_records}
_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": json_lines_records,
    ".ndjson": json_lines_records,
    ".json": json_records,
    ".parquet": parquet_records,
}


def resolve(path: str | PathLike[str]) -> Path:
    """The file behind a data path. `sample` names the shipped, model-labelled messages, unless the user has one."""
    shipped = str(path) == "sample" and not Path(path).exists()  # a Path has lost the start of `./sample`
    return DATA_FOLDER / "sample.jsonl" if shipped else Path(path).expanduser()


def source_of(data: Data) -> Path:
    """What an error calls the data: its file, or "the given data"."""
    return resolve(data) if isinstance(data, str | PathLike) else GIVEN


def read_rows(source: Data, columns: Columns | None = None) -> Iterator[Row]:
    """Every row that is not empty, or that holds the place of a blank text to predict. There is at least one."""
    columns = columns or Columns()
    return with_whole_documents(_rows(source, columns))


def _rows(source: Data, columns: Columns) -> Iterator[Row]:
    path, empty = source_of(source), True
    records = memory_records(source) if path is GIVEN else _file_records(path, columns)
    for number, record in from_exports(path, records, columns.theirs("text")):
        row = Row(path, number, {}).inner(record, "a row")
        row = columns.applied(row, first=empty) if row.cells else row
        if number > limits.MAX_ROWS:
            raise limits.too_many_rows(path)
        if any(cell is not None and cell != "" for cell in row.cells.values()) or _is_to_predict(row):
            if version := re.fullmatch(r"\d{1,9}", row.name("format_version")):
                check_version(path, int(version[0]), FORMAT_VERSION)
            empty = False
            yield row
    if empty:
        raise UserError(f"{path} has no rows.")


def _is_to_predict(row: Row) -> bool:
    answers = ("annotations", "answer", "Span", "chosen", "output")
    return ("text" in row or "query" in row) and not any(column in row for column in answers)


def _file_records(path: Path, columns: Columns) -> Records:
    suffix, known = path.suffix.lower() or ".jsonl", [*_READERS, *_SHEETS, ".qdpx"]
    if not os.path.exists(path):  # noqa: PTH110  (which, unlike pathlib's, takes a name that is too long)
        if " " in str(path) and path.suffix.lower() not in known:  # it may be a message, so it is not shown
            raise UserError("The data is no file's path. In Python, give a message's text in a list.")
        raise UserError(f"{path}: no such file. Check the path.")
    if (project := project_records(path)) is not None:
        return project
    if not path.is_dir() and suffix not in _READERS | _SHEETS:
        kinds = ", ".join(known)
        raise UserError(f"{path}: unknown file type. Use {kinds}, a folder of brat files or one saved by `datasets`.")
    if (
        sum(file.stat().st_size for file in (path.rglob("*.arrow") if path.is_dir() else [path]))
        > limits.MAX_FILE_BYTES
    ):
        raise UserError(f"{path} is larger than {limits.MAX_FILE_BYTES >> 30} GiB. Split it.")
    if path.is_dir():
        return dataset_records(path)
    return _SHEETS[suffix](path, columns) if suffix in _SHEETS else _READERS[suffix](path)


def json_line(record: dict[str, Any]) -> bytes:
    """A row of a file that we write. Half characters in a model's reply stay JSON escapes."""
    line = json.dumps(record | {"format_version": FORMAT_VERSION}, ensure_ascii=False)
    return line.encode(errors="backslashreplace") + b"\n"
