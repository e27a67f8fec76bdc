"""Processes that each hold the model and share the messages. `worker.py` is their side.

A worker asks for messages as it needs them, so a slow one gets fewer and no queue grows. Workers are new interpreters
and not `multiprocessing`'s, which would run the user's script again.
"""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any
from weakref import finalize

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.errors import Stopped, UserError

_SHARE = 32  # messages that a worker is handed at once


class Workers:
    """One process for each of `environments`, holding the `Replier` that `make_replier` gives it until `close`."""

    def __init__(self, make_replier: Callable[[], Any], environments: Sequence[Mapping[str, str]]) -> None:
        self._processes: dict[Any, subprocess.Popen[bytes]] = {}  # by our end of the line to each
        self.close = finalize(self, _end, self._processes)
        for own in environments:
            ours, theirs = Pipe()
            with theirs:
                self._processes[ours] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "pvminer_fast.inference.worker", str(theirs.fileno())],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **own},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            _send(ours, make_replier)

    @property
    def alive(self) -> bool:
        return bool(self._processes)

    def replies(
        self, source: object, messages: Iterable[Message], prompter: Prompter, *options: object
    ) -> Iterator[tuple[int, Reply]]:
        """When a worker fails, the others finish what they hold. Any end but the normal one closes them all."""
        try:
            yield from self._share((source, prompter, *options), enumerate(messages))
        except BaseException:
            self.close()
            raise

    def _share(self, job: tuple[object, ...], messages: Iterator[tuple[int, Message]]) -> Iterator[tuple[int, Reply]]:
        busy, failures = list(self._processes), list[UserError]()
        for line in busy:
            _send(line, job)
        for line in busy:
            _send(line, list(islice(messages, _SHARE)))
        while busy:
            for line in list[Any](wait(busy)):
                match self._receive(line):
                    case "more":
                        _send(line, [] if failures else list(islice(messages, _SHARE)))
                    case "done":
                        busy.remove(line)
                    case UserError() as failure:
                        busy.remove(line)
                        failures.append(failure)
                    case logging.LogRecord() as record:
                        if (log := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                            log.handle(record)
                    case answered:
                        yield answered
        if failures:
            raise failures[0]

    def _receive(self, line: Any) -> Any:
        with suppress(EOFError, OSError):
            return line.recv()
        status = self._processes[line].wait()
        if -status in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process of a job
            raise Stopped("in a worker")
        cause = "was killed, perhaps for lack of memory" if -status == signal.SIGKILL else f"ended with status {status}"
        return UserError(f"A worker {cause}. The same command continues; --workers 1 needs the least memory.")


def _send(line: Connection, value: object) -> None:
    with suppress(ConnectionError):  # a dead worker is reported when its line is read
        line.send(value)


def _end(processes: dict[Any, subprocess.Popen[bytes]]) -> None:
    for process in processes.values():
        process.kill()
    while processes:
        line, process = processes.popitem()
        process.wait()
        line.close()
