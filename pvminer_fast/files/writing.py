"""Writing a whole file privately and atomically."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import atomic, make_folder, restrict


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


def write_text(path: Path, text: str) -> None:
    write_bytes(path, [text.encode(errors="backslashreplace")])
