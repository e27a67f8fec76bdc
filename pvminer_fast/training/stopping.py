"""Stopping on a signal, at a point where all ranks can stop together."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

from pvminer_fast.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_LAUNCHERS = {"deepspeed", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run"}


def _launchers() -> list[int]:
    """The process ids of the launchers above this process, the nearest first."""
    found = []
    with suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and _LAUNCHERS & {Path(word).name for word in process.cmdline()[:4]}:
            found.append(process.pid)
            process = process.parent()
    return found


class StopSignal:
    """A note of a signal. A launcher's death counts as one: `deepspeed` dies of a signal without passing it on."""

    def __init__(self) -> None:
        self._received = False
        self._ranks = 0  # until the job has started
        self._launchers = _launchers()

    def note(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C ends the job at once, but not on several ranks, whose launcher repeats the first.
        if number == signal.SIGINT and (self._ranks == 0 or (self._received and self._ranks == 1)):
            raise KeyboardInterrupt
        self._received = True

    def on_any_rank(self) -> bool:
        from pvminer_fast.training import ranks  # signals are noted from before torch is imported

        self._ranks = ranks.count()
        orphaned = bool(self._launchers) and _launchers() != self._launchers
        return ranks.on_any(self._received or orphaned)

    def check(self, where: str) -> None:
        if self.on_any_rank():
            raise Stopped(where)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Only the main thread can handle signals. In another, this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, before in earlier.items():
            signal.signal(number, before)


@contextmanager
def stopping_at_once(where: str) -> Iterator[None]:
    """For work with nothing to save. A signal ends it with `Stopped`, even if a library catches the interruption."""
    received = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    try:
        with handling(STOP_SIGNALS, interrupt):
            yield
    finally:
        if received:
            raise Stopped(where) from None


_entered: list[StopSignal] = []


@contextmanager
def stop_signal() -> Iterator[StopSignal]:
    """Within the block, SIGTERM, SIGUSR1 and a first Ctrl-C only leave a note. An inner block reads the outer's."""
    stop = _entered[0] if _entered else StopSignal()
    _entered.append(stop)
    try:
        with handling(STOP_SIGNALS, stop.note):
            yield stop
    finally:
        _entered.pop()
