"""Long documents from a review sheet, whose rows each show an excerpt and where it starts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from pvminer_fast.annotations.formats.rows import Row, fold
from pvminer_fast.annotations.spans import locate

TEXT_START = "text_start"


def with_whole_documents(rows: Iterator[Row]) -> Iterator[Row]:
    first = next(rows)
    if TEXT_START not in first or "format_version" not in first:
        yield from chain([first], rows)
        return
    every, documents = [first, *rows], defaultdict(list)
    for at, row in enumerate(every):
        if row.offset(TEXT_START) is not None and row.text("text"):
            documents[row.name("id")].append(at)
    for own in documents.values():
        for at, row in zip(own, _joined([every[at] for at in own]), strict=True):
            every[at] = row
    yield from every


def _joined(rows: list[Row]) -> Iterator[Row]:
    """The first row gets the whole text, and each its Span's offset in that. Excerpts that were deleted stay out."""
    excerpts = [(row.offset(TEXT_START) or 0, row.text("text")) for row in rows]
    text, lost, moved = "", 0, dict[tuple[int, str], int]()
    for (start, excerpt), row in sorted(dict(zip(excerpts, rows, strict=True)).items(), key=lambda item: item[0]):
        if (gap := start - lost - len(text)) > 0:
            text, lost = text + "\n", lost + gap - 1
        at = moved[start, excerpt] = start - lost
        known = text[at : at + len(excerpt)]
        if not excerpt.startswith(known):
            raise row.error("`text` does not fit the document's other excerpts. Undo the change to it or `text_start`.")
        text += excerpt[len(known) :]
    for row, (start, excerpt) in zip(rows, excerpts, strict=True):
        span, within = row.text("Span").strip(), (row.offset("start") or 0) - start
        found = (within, 0) if within >= 0 and excerpt.startswith(span, within) else locate(span, excerpt)
        changes = {"text": text if row is rows[0] else None, fold("start"): found and moved[start, excerpt] + found[0]}
        yield replace(row, cells={name: changes.get(name, cell) for name, cell in row.cells.items()})
