"""Locks between processes. Another node is a process whose `flock` excludes no one, as on GPFS."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import filelock
import pytest

from pvminer_fast.errors import UserError
from pvminer_fast.files import locks
from pvminer_fast.files.locks import lock_file, lock_folder
from tests.support.launch import ROOT

HOLDER = """
import errno, fcntl, os, pathlib, socket, sys
def missing(*_):
    raise OSError(errno.ENOSYS, "no locks")
fcntl.flock = lambda *_: None
if sys.argv[2] == "no locks":
    fcntl.flock = fcntl.lockf = missing
socket.gethostname = lambda: "another-node"
from pvminer_fast.files import locks
locks.LEASE_SECONDS = 1.5
with locks.lock_folder(pathlib.Path(sys.argv[1])):
    try:
        locks.lock_folder(pathlib.Path(sys.argv[1])).__enter__()
    except locks.UserError:
        pass
    print("held", flush=True)
    sys.stdin.read()
"""


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@contextmanager
def held_on_another_node(folder, system):
    """The holder has also been refused a second hold, which must not cost it the first. It is killed in the end."""
    command = [sys.executable, "-c", HOLDER, folder, system]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            yield
        finally:
            holder.kill()


@pytest.mark.parametrize("system", ["gpfs", "no locks"])
def test_a_job_on_another_node_is_respected_until_it_dies(tmp_path, monkeypatch, system):
    if system == "no locks":
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
        monkeypatch.setattr(fcntl, "lockf", failing(errno.ENOSYS))
        monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    with held_on_another_node(tmp_path, system), pytest.raises(UserError, match="Another job"), lock_folder(tmp_path):
        pass
    assert list(tmp_path.iterdir())
    with lock_folder(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_second_holder_in_this_process_is_refused_by_any_path(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with lock_folder(tmp_path / "out"), pytest.raises(UserError, match="Another job"), lock_folder(tmp_path / "link"):
        pass


@pytest.mark.parametrize("kind", [filelock.FileLock, filelock.SoftFileLock])
def test_an_earlier_releases_marker_does_not_block(tmp_path, kind):
    with kind(tmp_path / "copied"):
        (tmp_path / ".lock").write_bytes((tmp_path / "copied").read_bytes())
    with lock_folder(tmp_path):
        pass


def test_nothing_is_left_beside_an_output(tmp_path):
    with lock_file(output := tmp_path / "out.jsonl"), lock_file(tmp_path / "out.csv"):
        output.touch()
    assert list(tmp_path.iterdir()) == [output]


def test_a_marker_that_its_holder_removes_as_we_open_it_is_not_taken_for_the_lock(tmp_path, monkeypatch):
    lockf, removed = fcntl.lockf, []

    def late(*arguments):
        if not removed:
            removed.append((tmp_path / ".lock").unlink())
        lockf(*arguments)

    monkeypatch.setattr(fcntl, "lockf", late)
    with lock_folder(tmp_path):
        assert removed and (tmp_path / ".lock").exists()


def test_a_missing_or_read_only_folder_is_named(tmp_path, monkeypatch):
    (link := tmp_path / "scratch").symlink_to(tmp_path / "purged")
    with pytest.raises(UserError, match="scratch links to a missing folder"), lock_folder(Path(link, "out")):
        pass
    monkeypatch.setattr(os, "open", failing(errno.EROFS))
    with pytest.raises(UserError, match=f"Cannot write to {tmp_path}: Read-only"), lock_folder(tmp_path):
        pass
