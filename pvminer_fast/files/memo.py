"""What the stages of one run have in common, made once and kept in memory until the run ends."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_KEPT: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """An inner block shares the outer's memory."""
    token = _KEPT.set(_KEPT.get() if is_remembering() else {})
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_remembering() -> bool:
    return _KEPT.get() is not None


def once[T](key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave for this key within `remembering`. Outside it, nothing is kept."""
    if (kept := _KEPT.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    return kept[key]
