"""A very long document's triples in sections, which are compared as messages are.

Over a whole document nearly every Code occurs, and a short Span overlaps some gold one wherever it stands.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import repeat

from pvminer_fast.annotations.spans import locate_in_order, stands_at
from pvminer_fast.annotations.triples import Mark, Triple

LONG, SECTION = 10_000, 2000  # characters


def by_section(text: str, marks: Iterable[Mark]) -> list[list[Mark]]:
    """A Span belongs where it starts. One that is not in the text goes with the one before it."""
    if len(text) <= LONG:
        return [list(marks)]
    marks, sections, at = list(marks), [list[Mark]() for _ in range(0, len(text), SECTION)], 0
    places = locate_in_order((mark.triple.span for mark in marks), text, _starts_in(text, marks))
    for mark, place in zip(marks, places, strict=True):
        at = place[0] // SECTION if place else at
        sections[at].append(mark._replace(start=place[0]) if place else mark)
    return sections


def _starts_in(text: str, marks: Sequence[Mark]) -> list[int | None]:
    """The marks may be from a copy of the text with the other kind of line end, as a spreadsheet's are."""
    ends = [found.start() for found in re.finditer("\n", text)]
    step = -1 if "\r\n" in text else 1  # what each line end adds in that copy
    theirs = [end + step * count for count, end in enumerate(ends, 1)]
    given = [mark.start for mark in marks]
    moved = [start and start - step * bisect_left(theirs, start) for start in given]
    spans = [mark.triple.span for mark in marks]
    return max(given, moved, key=lambda starts: sum(map(bool, map(stands_at, spans, repeat(text), starts))))


def as_marks(triples: Sequence[Triple], starts: Sequence[int | None]) -> list[Mark]:
    return list(map(Mark, triples, starts if len(starts) == len(triples) else [None] * len(triples)))


def side_by_side(text: str, *answers: Iterable[Mark]) -> list[tuple[tuple[Triple, ...], ...]]:
    """For each section, the triples of each answer."""
    sections = zip(*(by_section(text, answer) for answer in answers), strict=True)
    return [tuple(tuple(mark.triple for mark in marks) for marks in section) for section in sections]
