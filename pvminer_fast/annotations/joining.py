"""A document's triples from those of its overlapping windows."""

from collections.abc import Sequence
from typing import NamedTuple

from pvminer_fast.annotations.spans import Place
from pvminer_fast.annotations.triples import Triple


class Found(NamedTuple):
    triple: Triple
    place: Place | None
    confidence: float | None


def join(text: str, windows: Sequence[tuple[Place, Sequence[Found]]]) -> list[Found]:
    """In the order of the text, and then those whose Span is not in their window.

    The given places count from their window's start.
    """
    done: dict[tuple[Place, Triple], Found] = {}
    nowhere: dict[Triple, Found] = {}
    open_: dict[tuple[Place, Triple], Found] = {}  # of the window before, which this one may have seen too
    before = 0, 0
    for window, answer in windows:
        own: dict[tuple[Place, Triple], Found] = {}
        for triple, place, confidence in answer:
            if place is None:
                nowhere.setdefault(triple, Found(triple, None, confidence))
                continue
            place = window[0] + place[0], window[0] + place[1]
            twins = [key for key in open_ if key[1][:2] == triple[:2] and key[0][0] < place[1] and place[0] < key[0][1]]
            found = Found(triple, place, confidence)
            if twins:
                twin = min(twins, key=lambda key: abs(key[0][0] - place[0]) + abs(key[0][1] - place[1]))
                found = _one_of(text, (twin[0], before, open_.pop(twin)), (place, window, found))
            own.setdefault((found.place or place, found.triple), found)
        done |= open_
        open_, before = own, window
    return [*(found for _, found in sorted((done | open_).items(), key=lambda item: item[0][0][0])), *nowhere.values()]


def _one_of(text: str, earlier: tuple[Place, Place, Found], later: tuple[Place, Place, Found]) -> Found:
    """Each comes with its place and its window's. A Span that runs into a window's edge may go on past it."""
    (first, (_, last_seen), one), (second, (first_seen, _), other) = earlier, later
    cut_start = first[0] < second[0] and not text[first_seen : second[0]].strip()
    cut_end = first[1] < second[1] and not text[first[1] : last_seen].strip()
    if not (cut_start or cut_end):  # each saw all of it, so the one with more text around it is trusted
        return one if last_seen - first[1] >= second[0] - first_seen else other
    place = (first if cut_start else second)[0], (second if cut_end else first)[1]
    sure = min((each.confidence for each in (one, other) if each.confidence is not None), default=None)
    return Found(one.triple._replace(span=text[slice(*place)]), place, sure)
