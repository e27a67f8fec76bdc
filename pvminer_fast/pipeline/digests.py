"""Short texts that change when a file, a model or a setting does."""

import json
from pathlib import Path
from typing import Any

import xxhash

from pvminer_fast.source import ModelSource

_BLOCK, _BLOCKS = 1 << 16, 256
_MODEL_SETTINGS = ("config.json", "adapter_config.json", "generation_config.json", "tokenizer*", "chat_template*")


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    """Of a file's bytes. Weights can be 140 GB and training changes them throughout, so they are sampled."""
    size = path.stat().st_size
    step = max(_BLOCK, size // _BLOCKS) if path.suffix == ".safetensors" else _BLOCK
    state = xxhash.xxh3_128(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, step):
            file.seek(start)
            state.update(file.read(_BLOCK))
    return state.hexdigest()


def model_digest(source: ModelSource) -> str:
    """Of the weights, settings and tokenizer of a base model and its adapter."""
    paths = source.fetch_weights()
    for folder in filter(None, (source.base, source.adapter)):
        paths += sorted(path for name in (*_MODEL_SETTINGS, "adapter_model.*") for path in folder.glob(name))
    return digest([file_digest(path) for path in paths if path.is_file()])
