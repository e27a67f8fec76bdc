"""The cells of an annotation sheet with a row for each predicted triple."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from pvminer_fast.annotations.formats.rows import fold
from pvminer_fast.annotations.review.items import FIRST_COLUMNS, LAST_COLUMNS, Item
from pvminer_fast.annotations.spans import Place
from pvminer_fast.annotations.tables import FORMAT_VERSION
from pvminer_fast.annotations.triples import KEYS
from pvminer_fast.annotations.windows import cut
from pvminer_fast.config.sections import WINDOW

_Triple = dict[str, Any]


def lines(items: Sequence[Item]) -> Iterator[list[Any]]:
    """The header, and then the rows."""
    own = {fold(header): header for item in reversed(items) for header in item.columns}
    yield [*FIRST_COLUMNS, *own.values(), *LAST_COLUMNS]
    for item in items:
        columns = {fold(header): cell for header, cell in item.columns.items()}
        cells = [columns.get(name) for name in own]
        for start, text, triples in _excerpts(item):
            for triple in triples or [{}]:
                problems = [*triple.get("problems", ()), *["cut_off"] * item.cut_off]
                sure = None if triple.get("confidence") is None else round(triple["confidence"], 4)
                labelled = [item.message.id, text, *map(triple.get, KEYS), sure, ", ".join(problems) or None]
                yield [*labelled, *cells, triple.get("start"), triple.get("end"), start, FORMAT_VERSION]


def _excerpts(item: Item) -> Iterator[tuple[int | None, str, list[_Triple]]]:
    """A short message whole, and a long one in overlapping parts, each with where it starts and its triples."""
    text, triples = _with_plain_line_ends(item.message.text, _flagged(item.triples))
    if len(text) <= WINDOW:
        yield None, text, triples
        return
    places = cut(text, WINDOW, [(one["start"], one["end"]) for one in triples if one["start"] is not None])
    held: dict[Place, list[_Triple]] = {place: [] for place in places}
    reach = list(accumulate((stop for _, stop in places), max))
    for triple in triples:
        held[places[bisect_left(reach, triple["end"] or 0)]].append(triple)
    for (start, stop), own in held.items():
        yield start, text[start:stop], own


def _flagged(triples: Sequence[_Triple]) -> list[_Triple]:
    """With what a sheet's reader would otherwise mend in silence."""
    seen, found = set(), []
    for triple in triples:
        mark = (*map(triple.get, KEYS), triple["start"])
        more = {"repeated": mark in seen, "space_around_span": triple["Span"] != triple["Span"].strip()}
        found.append(triple | {"problems": [*triple["problems"], *(name for name, holds in more.items() if holds)]})
        seen.add(mark)
    return found


def _with_plain_line_ends(text: str, triples: list[_Triple]) -> tuple[str, list[_Triple]]:
    """A spreadsheet keeps one character for each line end."""
    dropped = [found.start() for found in re.finditer("\r\n", text)]
    for triple in triples:
        triple["Span"] = plain_line_ends(triple["Span"])
        triple |= {key: at - bisect_left(dropped, at) for key in ("start", "end") if (at := triple[key]) is not None}
    return plain_line_ends(text), triples


def plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
