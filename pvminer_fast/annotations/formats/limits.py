"""How large a file may be, and the refusal of one that is too large or damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pvminer_fast.errors import UserError

MAX_FILE_BYTES = 16 << 30  # unpacked
MAX_WHOLE_BYTES = 4 << 30  # of JSON, which is decoded in one piece
SMALL_BYTES = 1 << 20  # a larger CSV or JSON Lines file is read a line at a time
STREAM_BYTES = 128 << 20  # a larger JSON Lines file is refused where it cannot be read so
MAX_ROW_BYTES = 16 << 20
MAX_ROWS = 10_000_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_TITLE_ROWS = 50


def too_many_rows(path: Path) -> UserError:
    return UserError(f"{path}, row {MAX_ROWS + 1}: a file may have {MAX_ROWS:,} rows. Split it.")


def row_too_long(path: Path, number: int) -> UserError:
    return UserError(f"{path}, row {number}: longer than {MAX_ROW_BYTES >> 20} MiB. Shorten or split it.")


@contextmanager
def refusing_damage(path: Path, remedy: str) -> Iterator[None]:
    """The libraries of binary formats raise errors of every type on a damaged file, and some quote its contents."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception:
        raise UserError(f"{path} cannot be opened as {remedy}.") from None
