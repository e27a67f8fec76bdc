"""Short texts that change when a file, a model or a setting does."""

import json
from pathlib import Path
from typing import Any

import xxhash

from pvminer_fast.source import ModelSource

_MODEL_FILES = ("config.json", "generation_config.json", "adapter_*", "tokenizer*", "chat_template*")


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def model_digest(source: ModelSource, known: dict[str, str] | None = None) -> str:
    """Of the weights, settings and tokenizer of a base model and its adapter.

    The base's weights can be 140 GB. `known` remembers their digests for as long as the files stay untouched.
    """
    known, digests = {} if known is None else known, []
    for path in source.fetch_weights():
        status = path.stat()
        stamp = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"
        digests.append(known.setdefault(stamp, known.get(stamp) or file_digest(path)))
    for folder in filter(None, (source.base, source.adapter)):
        paths = sorted(path for name in _MODEL_FILES for path in folder.glob(name))
        digests += (file_digest(path) for path in paths if path.is_file())
    return digest(digests)
