"""Short texts that change when a file or a setting does."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from pvminer_fast.files.memo import once

KNOWN: dict[str, str] = {}  # the digests of large files that this process has read or been told, by `file_stamp`


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    return once(("digest", path.resolve(), file_stamp(path)), partial(_read_digest, path))


def file_stamp(path: Path) -> str:
    """Changes when the file does, without reading it."""
    status = path.stat()
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _read_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def remembered_digests(paths: Sequence[Path], known: dict[str, str] = KNOWN) -> list[str]:
    """Of large files. `known` and this process each keep a digest for as long as its file stays untouched."""
    digests = []
    for path in paths:
        stamp = file_stamp(path)
        known[stamp] = KNOWN[stamp] = known.get(stamp) or KNOWN.get(stamp) or file_digest(path)
        digests.append(known[stamp])
    return digests
