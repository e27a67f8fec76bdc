"""What every tool's reader gives: tasks with marks, in the tool's own offsets."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.errors import UserError

type Codes = list[tuple[tuple[str, ...], str]]  # each code's path of names, and its description

JOINER = " > "  # between the levels of a label


class Counting(NamedTuple):
    """How offsets count a text."""

    unit: Literal["code points", "UTF-16 units", "grapheme clusters"] = "code points"
    line_end: int | None = None  # what a line end counts for, where that is not its length in the file
    inclusive: bool = False  # the end is the last character, and not the place after it
    first: int = 0  # the first character's offset: 1 after a byte-order mark that counts

    def __str__(self) -> str:
        line_end = f", a line end as {self.line_end}" * bool(self.line_end)
        return f"{self.unit}{line_end}{', the end included' * self.inclusive}{', from 1' * self.first}"


class Highlight(NamedTuple):
    """One label on one or more fragments of a text."""

    label: str
    fragments: tuple[tuple[int, int], ...]
    quote: str | None = None  # the marked text, which must agree
    hint: str | None = None  # probably the marked text or its beginning
    place: str = "a span"  # what an error calls it


@dataclass(slots=True)
class Task:
    """One annotator's work on one message."""

    number: int
    text: str
    id: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    annotator: str | None = None
    marks: list[Highlight] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # labels of the whole message
    if_empty: Unlabelled | None = None  # what having no label means; None is "read, and has no triples"


@dataclass(slots=True)
class Export:
    path: Path
    tool: str
    countings: list[Counting]  # the tool's rule, then the others that its files are known to follow
    tasks: list[Task] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    from_text_files: bool = False  # whose line ends are the platform's, and no part of the message

    def error(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.path}, row {number}: {problem}")

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        """Refuses a row of the wrong shape, without Python's message, which could quote it."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            problem = f"a text, label or offset is missing, or is not as {self.tool} writes it. Export the data again."
            raise self.error(number, problem) from None


def checked[T](value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def name_of(value: Any) -> str | None:
    """An id or a user as text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None or isinstance(value, list | dict) else str(value).strip() or None


def required_name(value: Any) -> str:
    return checked(name_of(value), str)


def fragment(start: Any, end: Any) -> tuple[int, int]:
    if any(isinstance(offset, bool) or int(offset) != float(offset) for offset in (start, end)):
        raise ValueError
    return int(start), int(end)
