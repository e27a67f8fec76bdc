"""Rows from JSON and JSON Lines."""

import json
import re
from codecs import BOM_UTF8
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pydantic_core

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.rows import Records
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text

_VALUE_START = re.compile(r"[^\s\ufeff]")  # files joined with `cat` have a byte-order mark at each joint


def json_records(path: Path) -> Records:
    """One list of rows, or rows one after another; files of either kind go by either name."""
    text, decoder = read_text(path, limits.MAX_WHOLE_BYTES), json.JSONDecoder()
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


def json_lines_records(path: Path) -> Records:
    size = path.stat().st_size
    if size > limits.STREAM_BYTES:
        return _streamed(path)
    return _streamed_if_plain(path) if size > limits.SMALL_BYTES else json_records(path)


def _streamed_if_plain(path: Path) -> Records:
    """From the first line that is not one row in UTF-8, the file is read whole."""
    given = 0
    with suppress(UserError, OSError):
        for number, record in _streamed(path):
            if isinstance(record, list):
                break
            yield number, record
            given += 1
        else:
            return
    yield from islice(json_records(path), given, None)


def _streamed(path: Path) -> Records:
    with path.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > limits.MAX_ROW_BYTES:
                raise limits.row_too_long(path, number)
            if line := line.removeprefix(BOM_UTF8).strip():
                try:
                    # `json` grows each long string in steps, which leaves a hole of that size in the heap.
                    yield number, pydantic_core.from_json(line, cache_strings="keys")
                except ValueError as error:
                    remedy = (
                        f"A JSON Lines file over {limits.STREAM_BYTES >> 20} MiB must be UTF-8, with a row on each line"
                    )
                    raise UserError(f"{path}, row {number}: not valid JSON ({error}). {remedy}.") from None
