"""One of the processes of `workers.py`.

It receives a function that makes its `Replier`, and then for each job the other arguments of `replies`, and lists
of numbered messages up to an empty one. It sends "more", numbered replies, log records, and "done" or a `UserError`.
"""

import logging
import os
import pickle
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from pvminer_fast.errors import UserError
from pvminer_fast.files.redaction import describe, redacted_output


class _Parent:
    """A thread always listens, so the parent never waits to send, and this process ends when the parent does."""

    def __init__(self, descriptor: int) -> None:
        self._line, self._received, self._sending = Connection(descriptor), SimpleQueue[bytes](), threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._received.put(self._line.recv_bytes())
        os._exit(0)

    def get(self) -> Any:
        return pickle.loads(self._received.get())

    def put_nowait(self, value: object) -> None:  # by the name that `QueueHandler` calls
        with self._sending, suppress(ConnectionError):
            self._line.send(value)


def _answer(parent: _Parent, replier: Any) -> None:
    source, *others = parent.get()
    positions: dict[int, int] = {}  # in the whole job, by the index here

    def messages() -> Iterator[Any]:
        indices = count()
        while share := parent.get():
            parent.put_nowait("more")  # it arrives while this share is used
            for position, message in share:
                positions[next(indices)] = position
                yield message

    for index, reply in replier.replies(source, messages(), *others):
        parent.put_nowait((positions.pop(index), reply))
    parent.put_nowait("done")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core holds the data
    parent, log = _Parent(int(sys.argv[1])), logging.getLogger("pvminer_fast")
    log.handlers, log.propagate = [QueueHandler(parent)], False
    log.setLevel(logging.INFO)
    with redacted_output():
        try:
            replier = parent.get()()
            while True:
                _answer(parent, replier)
        except UserError as error:
            parent.put_nowait(UserError(str(error)))
        except BaseException as error:  # a panic in a Rust library is no Exception
            parent.put_nowait(
                UserError(f"a worker failed, which was not expected. Please report this:\n{describe(error)}")
            )


if __name__ == "__main__":
    main()
