"""Writing a command's result without harming a file that is not an earlier result of the same kind."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.tables import json_line
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import refuse_overwrite
from pvminer_fast.files.writing import write_bytes

_HEAD_BYTES = 16 << 20


def check_output(path: Path, key: str, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse a path that is an input, or that exists and does not open with a record of ours holding `key`."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        sheets = " `predict` also writes .xlsx and .csv." * (key == "key")
        raise UserError(f"{path}: the output is JSON. End its name with .jsonl or .json.{sheets}")
    if path.is_dir():
        raise UserError(f"{path} is a folder, which this command did not write. Give the output a file's name.")
    refuse_overwrite(
        path, lambda path: path.is_file() and _opens_with(path, key), "Give the output another name.", inputs
    )


def _opens_with(path: Path, key: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    if not head:
        return True
    try:
        record, _ = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and {"format_version", key} <= record.keys()


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_bytes(path, map(json_line, rows))
