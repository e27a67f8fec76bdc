"""A text file of any size, decoded as it is read."""

import codecs
import io
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text


def open_text(path: Path) -> TextIO:
    """In the encoding that `read_text` would find, which can depend on the file's last byte."""
    if path.stat().st_size <= limits.SMALL_BYTES:
        return io.StringIO(read_text(path), newline=None)
    try:
        encoding = _encoding(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    if encoding == "cp1252":
        warn_once(f"{path} is not UTF-8, and is read as Windows-1252. If it is in another encoding, save it as UTF-8.")
    return path.open(encoding=encoding)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    for encoding in ["utf_16"] if wide else ["utf_8_sig", "cp1252"]:
        with suppress(UnicodeError), path.open(encoding=encoding, newline="") as text:
            while text.read(1 << 20):
                pass
            return encoding
    raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
