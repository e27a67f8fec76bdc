"""Command lines as processes of their own, forked from one that has already paid for the slow imports."""

import multiprocessing.forkserver
import os
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.support import launch

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])


def _run(arguments, variables, log, prepare):
    from pvminer_fast.cli import main

    os.environ.clear()
    os.environ.update(variables)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare()
    main(arguments)


class Command:
    """As much of `subprocess.Popen` as `launch.finish` needs. `prepare`, which must pickle, runs first."""

    def __init__(self, *arguments, prepare=None, **variables):
        with chdir(launch.ROOT):  # where the server finds `tests`
            multiprocessing.forkserver.ensure_running()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        settings = list(map(str, arguments)), launch.environment(**variables), self._log.name, prepare
        self._process = _FORKS.Process(target=_run, args=settings, daemon=True)
        self._process.start()
        self.pid, self.sentinel, self.kill = self._process.pid, self._process.sentinel, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout):
        self._process.join(timeout)
        with self._log:
            output = Path(self._log.name).read_text(errors="replace")
        assert self.poll() is not None, f"still running:\n{output}"
        return output, None


def start(*arguments, ranks=1, prepare=None):
    return [Command(*arguments, prepare=prepare, **own) for own in launch.rank_variables(ranks)]


def run(*arguments, ranks=1, prepare=None):
    """Each rank's status, and all their output."""
    return launch.finish(start(*arguments, ranks=ranks, prepare=prepare))
