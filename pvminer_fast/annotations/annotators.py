"""Who labelled a row, and settling what several annotators disagree on."""

import operator
import re
from collections.abc import Sequence
from functools import lru_cache

from pvminer_fast.annotations.sections import by_section
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import Mark, Triple, spans_overlap
from pvminer_fast.config.sections import Disagreement
from pvminer_fast.errors import UserError

_ANNOTATOR = re.compile(r"(annotator|coder|rater|labell?er)(id|name|initials)?|(annotated|coded|labell?ed)by")


class Unsettled(UserError):
    """Annotators disagree, and nothing says what to do about it."""


@lru_cache(maxsize=16)
def annotator_column(columns: tuple[str, ...]) -> str:
    return next(filter(_ANNOTATOR.fullmatch, columns), "")


def annotator_of(row: Row) -> str:
    column = annotator_column(tuple(row.cells))
    return column and row.name(column).casefold()


def settle(versions: Sequence[tuple[Row, Sequence[Mark]]], text: str, rule: Disagreement) -> list[Mark]:
    """Each annotator's marks come with their first row."""
    (first, marks), *others = versions
    triples = {mark.triple for mark in marks}
    differing = next((row for row, own in others if {mark.triple for mark in own} != triples), None)
    if differing is None or rule == "first":
        return list(marks)
    if rule == "refuse":
        problem = f"conflicts with row {first.number}: two annotators gave one message different triples."
        raise Unsettled(
            str(differing.error(f"{problem} Set `data.disagreement` or --disagreement to majority, union or first."))
        )
    needed = 1 if rule == "union" else len(versions) // 2 + 1
    sections = zip(*(by_section(text, own) for _, own in versions), strict=True)
    return [mark for section in sections for mark, count in _votes(section) if count >= needed]


def _votes(versions: Sequence[Sequence[Mark]]) -> list[tuple[Mark, int]]:
    """Equal labels on overlapping Spans are one triple, in the words of the first annotator who gave it."""
    known: list[Mark] = []
    counts: list[int] = []
    for own in versions:
        free, waiting = list(range(len(known))), list(own)
        for rule in (operator.eq, _alike):
            for mark in list(waiting):
                if (at := next((at for at in free if rule(known[at].triple, mark.triple)), None)) is not None:
                    counts[at] += 1
                    free.remove(at)
                    waiting.remove(mark)
        known += waiting
        counts += [1] * len(waiting)
    return list(zip(known, counts, strict=True))


def _alike(first: Triple, second: Triple) -> bool:
    return first[:2] == second[:2] and spans_overlap(first, second)
