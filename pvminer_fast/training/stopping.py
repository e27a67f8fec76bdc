"""Stopping on a signal, at a point where all ranks can stop together."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from pvminer_fast.errors import UserError
from pvminer_fast.training import ranks


class Stopped(UserError):
    def __init__(self, where: str) -> None:
        super().__init__(f"Stopped by a signal {where}. Run the same command again to resume.")


class StopSignal:
    """While entered, SIGTERM, SIGUSR1 and a first Ctrl-C only leave a note."""

    def __init__(self) -> None:
        self._received = False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
            self._earlier = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._received and ranks.count() == 1:  # launchers repeat a Ctrl-C to ranks
            raise KeyboardInterrupt
        self._received = True

    def on_any_rank(self) -> bool:
        if ranks.count() == 1:
            return self._received
        flags = torch.tensor([int(self._received)], device=ranks.device())
        dist.all_reduce(flags)
        return bool(flags.item())
