"""Holding a folder or an output file against other jobs, on this node or another.

filelock's native lock is `flock`, which GPFS keeps within a node. A POSIX lock holds across nodes and ends with its
process. Where the file system has none, a lease that its holder keeps renewing stands in.
"""

import errno
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import make_folder, restrict

log = logging.getLogger(__name__)
LEASE_SECONDS = 60.0  # a lease that is not renewed for this long is a dead job's
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_in_this_process: dict[Path, threading.Lock] = {}


class _TakenError(Exception):
    """Another holder has the lock."""


def lock_folder(folder: Path) -> AbstractContextManager[None]:
    """Create an `output_dir`, and hold it."""
    return _lock(folder / ".lock", folder, "change `output_dir`")


def lock_file(path: Path) -> AbstractContextManager[None]:
    """Hold the name of an output file, which may be replaced meanwhile."""
    return _lock(path.with_name(f".{path.name}.lock"), path, "give the output another name")


@contextmanager
def _lock(marker: Path, held: Path, remedy: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            make_folder(marker.parent)
            _acquire(marker.parent.resolve() / marker.name, stack)
        except (_TakenError, filelock.Timeout):
            raise UserError(f"Another job is using {held}. Wait, or {remedy}.") from None
        except OSError as error:
            cause = f"{error.filename} links to a missing folder" if error.errno == errno.EEXIST else error.strerror
            raise UserError(f"Cannot write to {held}: {cause}. Mend that, or {remedy}.") from None
        yield


def _acquire(marker: Path, stack: ExitStack) -> None:
    # A POSIX lock does not exclude its own process, which loses it by closing any descriptor of the file.
    local = _in_this_process.setdefault(marker, threading.Lock())
    if not local.acquire(blocking=False):
        raise _TakenError
    stack.callback(local.release)
    try:
        stack.enter_context(_posix_lock(marker))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        marker.unlink(missing_ok=True)
        stack.enter_context(_lease(marker.with_suffix(".lease")))


@contextmanager
def _posix_lock(marker: Path) -> Iterator[None]:
    """A holder removes the marker before it lets go, so a lock counts only on the file that still has the name."""
    while True:
        with os.fdopen(os.open(marker, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise _TakenError from None
            if _is_named(file.fileno(), marker):
                try:
                    restrict(marker)
                    yield
                    return
                finally:
                    if _is_named(file.fileno(), marker):  # its folder may have been moved or deleted
                        with suppress(OSError):  # a marker that stays blocks no one
                            marker.unlink()


def _is_named(descriptor: int, path: Path) -> bool:
    with suppress(OSError):  # NFS calls a removed file stale
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def _lease(marker: Path) -> AbstractContextManager[object]:
    def abandon(_: object) -> None:
        log.error("error: %s was lost while this job stood still, so it ends here. Run it again.", marker)
        os._exit(1)  # as if killed, since another job may be writing by now

    if marker.exists():
        log.info("Watching %s for up to %.0f s, to see whether its job is alive.", marker, LEASE_SECONDS)
    lease = filelock.SoftFileLease(marker, lease_duration=LEASE_SECONDS, on_compromise=abandon, mode=0o600)
    return lease.acquire(timeout=1.1 * LEASE_SECONDS + 1)
