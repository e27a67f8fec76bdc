"""Seconds, by what they were spent on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    """Every moment since its start counts for one part: the innermost that is open, or else `rest`."""

    def __init__(self, rest: str) -> None:
        self._seconds: dict[str, float] = {}
        self._open, self._mark = [rest], perf_counter()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        self._lap()
        self._open.append(name)
        try:
            yield
        finally:
            self._lap()
            self._open.pop()

    def credit(self, parts: Mapping[str, float]) -> None:
        """Move seconds from the open part to these, which were measured by another watch."""
        self._lap()
        add_seconds(self._seconds, parts)
        self._seconds[self._open[-1]] -= sum(parts.values())

    def read(self) -> dict[str, float]:
        self._lap()
        return dict(self._seconds)

    def _lap(self) -> None:
        earlier, self._mark = self._mark, perf_counter()
        add_seconds(self._seconds, {self._open[-1]: self._mark - earlier})


def add_seconds(total: dict[str, float], more: Mapping[str, float]) -> None:
    for name, seconds in more.items():
        total[name] = total.get(name, 0.0) + seconds
