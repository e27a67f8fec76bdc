"""The text of a user's file."""

import logging
from functools import lru_cache
from pathlib import Path

import charset_normalizer

from pvminer_fast.errors import UserError

log = logging.getLogger(__name__)
MAX_SETTINGS_BYTES = 4 << 20  # of a config, a codebook, a template or confusions


def read_text(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than {limit >> 20:,} MiB. Check that it is the right file.")
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None


def decode(data: bytes, source: str | Path) -> str:
    return data.decode(encoding_of(data, source))


def encoding_of(data: bytes, source: str | Path) -> str:
    # With no sample to judge, the library takes the first encoding that fits. Given one, it can prefer Windows-1252
    # for valid UTF-8 with a few symbols.
    found = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    if found is None:
        raise UserError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if found.encoding == "cp1252":
        _warn_once(str(source))
    return "utf_8_sig" if found.encoding == "utf_8" else found.encoding


@lru_cache
def _warn_once(source: str) -> None:
    """Almost any bytes are valid Windows-1252, so only the user can tell."""
    log.warning("%s is not UTF-8, and is read as Windows-1252. If it is in another encoding, save it as UTF-8.", source)
