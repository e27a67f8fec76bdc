"""Writing files so that a killed job leaves either the whole of one or none of it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pvminer_fast.errors import UserError


def partial_path(path: Path) -> Path:
    """Where `path` is built before it is published."""
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(path: Path) -> None:
    """Flush the partial file or folder to disk, make it private to its owner, and give it its name."""
    partial = partial_path(path)
    for item in [*partial.rglob("*"), partial]:
        item.chmod(0o700 if item.is_dir() else 0o600)
        descriptor = os.open(item, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    if partial.is_dir():
        remove(path)
    partial.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` if the block ends normally."""
    partial = partial_path(path)
    partial.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(path)
    finally:
        remove(partial)


def lock_output_dir(lock: Path) -> AbstractContextManager[object]:
    """Create the folder of the file `lock`, private to its owner, and hold it against other jobs."""
    try:
        lock.parent.mkdir(0o700, parents=True, exist_ok=True)
        return FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another job is using {lock.parent}. Wait, or change `output_dir`.") from None
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {lock.parent}: {error.strerror}.") from None


def check_version(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(f"{path} has format version {found}; this release reads up to {supported}. Upgrade to open it.")
