"""Writing a command's result without harming a file that is not an earlier result of the same kind."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from pvminer_fast.annotations.tables import json_line
from pvminer_fast.errors import UserError
from pvminer_fast.storage import atomic, make_folder, restrict

_HEAD_BYTES = 16 << 20


def check_output(path: Path, key: str, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse a path that is an input, or that exists and does not open with a record of ours holding `key`."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise UserError(f"{path}: the output is JSON. End its name with .jsonl or .json.")
    if not path.exists():
        return
    if any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise UserError(f"{path} is also an input. Give the output another name.")
    if not path.is_file() or (path.stat().st_size and not _opens_with(path, key)):
        raise UserError(f"{path} exists, and this command did not write it. Remove it, or give another name.")


def _opens_with(path: Path, key: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    try:
        record, _ = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and {"format_version", key} <= record.keys()


def open_private(path: Path) -> BinaryIO:
    """Open for appending, creating a restricted file and its folder."""
    make_folder(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    restrict(path)
    return os.fdopen(descriptor, "ab")


def write_bytes(path: Path, pieces: Iterable[bytes]) -> None:
    try:
        with atomic(path) as partial, open_private(partial) as file:
            file.writelines(pieces)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from None


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_bytes(path, map(json_line, rows))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, [text.encode(errors="backslashreplace")])
