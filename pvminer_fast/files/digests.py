"""Short texts that change when a file or a setting does."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

_THIS_PROCESS: dict[str, str] = {}


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def remembered_digests(paths: Sequence[Path], known: dict[str, str] = _THIS_PROCESS) -> list[str]:
    """Of large files. `known` keeps each digest for as long as its file stays untouched."""
    digests = []
    for path in paths:
        status = path.stat()
        stamp = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
        digests.append(known.setdefault(stamp, known.get(stamp) or file_digest(path)))
    return digests
