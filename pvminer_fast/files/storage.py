"""Writing files that strangers cannot read, and of which a killed job leaves either the whole or nothing."""

import grp
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pvminer_fast.errors import UserError

GROUP_VARIABLE = "PVMINER_GROUP"


def reading_group() -> int | None:
    """The id of the Unix group that the user has asked to let read what we write."""
    if not (name := os.environ.get(GROUP_VARIABLE)):
        return None
    with suppress(KeyError):
        group = grp.getgrnam(name).gr_gid
        if os.geteuid() == 0 or group in (os.getegid(), *os.getgroups()):
            return group
    raise UserError(f"{GROUP_VARIABLE}: you are in no group named `{name}`. `id -Gn` lists your groups.")


def restrict(path: Path) -> None:
    """Leave a file or folder to its owner, and readable by `reading_group`."""
    mode, group = 0o750 if path.is_dir() else 0o640, reading_group()
    inherited = path.stat().st_mode & stat.S_ISGID  # clusters count a project's quota by it
    if group is not None:
        os.chown(path, -1, group)
    path.chmod(inherited | (mode & 0o700 if group is None else mode))


def make_folder(folder: Path) -> None:
    """Create it and its missing parents, restricted. One that exists keeps its permissions."""
    for level in reversed([folder, *folder.parents]):
        if not level.exists():
            level.mkdir(0o700, exist_ok=True)
            restrict(level)


def partial_path(path: Path) -> Path:
    """Where `path` is built: in a private folder, whatever permissions a library gives the files that it writes."""
    return path.with_name(f".{path.name}.partial") / path.name


def begin(path: Path) -> Path:
    """Make room at `partial_path(path)`, and return that."""
    make_folder(path.parent)
    abandon(path)
    partial_path(path).parent.mkdir(0o700)
    return partial_path(path)


def abandon(path: Path) -> None:
    """Delete what an unfinished write of `path` has left."""
    workspace = partial_path(path).parent
    if workspace.is_dir():
        shutil.rmtree(workspace)
    else:
        workspace.unlink(missing_ok=True)


def abandon_all(folder: Path, pattern: str) -> None:
    for workspace in folder.glob(f".{pattern}.partial"):
        abandon(folder / workspace.stem[1:])


def publish(path: Path) -> None:
    """Restrict the partial file or folder, flush it to disk, and give it its name."""
    partial = partial_path(path)
    for item in [*partial.rglob("*"), partial]:
        restrict(item)
        sync(item)
    if partial.is_dir() and path.exists():
        path.rename(partial.with_name(f"{path.name}.replaced"))
    partial.replace(path)
    sync(path.parent)
    abandon(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists. No part of a folder is ever left under its name."""
    if path.exists():
        path.rename(begin(path))
        abandon(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` if the block ends normally."""
    partial = begin(path)
    try:
        with os_errors(path):
            yield partial
        publish(path)
    finally:
        abandon(path)


@contextmanager
def os_errors(path: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk in an exception's text. Raise it as the OSError that it is."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
        raise


def check_version(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(f"{path} has format version {found}; this release reads up to {supported}. Upgrade to open it.")
