"""Holding a folder or an output file against other jobs."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import make_folder, restrict


def lock_folder(folder: Path) -> AbstractContextManager[object]:
    """Create an `output_dir`, and hold it."""
    return _lock(folder / ".lock", folder, "change `output_dir`")


def lock_file(path: Path) -> AbstractContextManager[object]:
    """Hold the name of an output file, which may be replaced meanwhile."""
    return _lock(path.with_name(f".{path.name}.lock"), path, "give the output another name")


def _lock(marker: Path, held: Path, remedy: str) -> AbstractContextManager[object]:
    try:
        make_folder(marker.parent)
        lock = FileLock(marker, timeout=0, mode=0o600).acquire()
        restrict(marker)
        return lock
    except Timeout:
        raise UserError(f"Another job is using {held}. Wait, or {remedy}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {held}: {error.strerror}. Mend that, or {remedy}.") from None
