"""A text file of any size, decoded as it is read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from pvminer_fast.annotations.formats import limits
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import encoding_of, read_text

_SAMPLE_BYTES = 1 << 20  # even, as UTF-16 needs


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    if path.stat().st_size <= limits.SMALL_BYTES:
        yield io.StringIO(read_text(path), newline=None)
        return
    try:
        with path.open("rb") as file:
            encoding = encoding_of(_sample(file), path)
        with path.open(encoding=encoding) as text:
            yield text
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UserError(f"{path} does not keep to the encoding that it starts in. Save it as UTF-8.") from None


def _sample(file: BinaryIO) -> bytes:
    """The first block that is more than ASCII. It ends on two ASCII bytes, which split no character in any encoding."""
    blocks = iter(lambda: file.read(_SAMPLE_BYTES), b"")
    sample = bytearray(next((block for block in blocks if not block.isascii()), b""))
    while not sample[-2:].isascii() and (more := file.read(2)):
        sample += more
    return bytes(sample)
