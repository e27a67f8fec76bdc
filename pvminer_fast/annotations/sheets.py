"""A message's triples from the rows of an annotation sheet, which may repeat or contradict each other."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache

from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.labels import check_count
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import Triple

_ANNOTATOR = re.compile(r"(annotator|coder|rater|labell?er)(id|name|initials)?|(annotated|coded|labell?ed)by")


class SheetLabels:
    """The triples of one message, by annotator."""

    def __init__(self, first: Row, text: str) -> None:
        self.first, self.text, self.named = _place(first), text, bool(first.name("id"))
        self._annotator = ""  # a blank cell means the one above
        self._given: dict[str, tuple[Row, list[Triple]]] = {}  # with the annotator's first row

    def add(self, row: Row, triples: list[Triple]) -> None:
        column = _annotator_column(tuple(row.cells))
        self._annotator = (column and row.name(column).casefold()) or self._annotator
        _, given = self._given.setdefault(self._annotator, (_place(row), []))
        given += triples
        check_count(row, len(given))

    def agreed(self) -> tuple[Triple, ...]:
        versions = [(row, self._once(given)) for name, (row, given) in self._given.items() if name or given]
        (first, triples), *others = versions or [(self.first, ())]
        for row, other in others:
            if set(other) != set(triples):
                raise row.error(
                    f"conflicts with row {first.number}: two annotators gave one message different triples. "
                    "Keep the agreed rows, or remove the annotator's column to take every triple of both."
                )
        return triples

    def _once(self, triples: list[Triple]) -> tuple[Triple, ...]:
        """Without repeats, other than a row for each mention of a Span under one id."""
        seen, kept = Counter[Triple](), []
        for triple in triples:
            seen[triple] += 1
            if seen[triple] == 1 or (self.named and seen[triple] <= _mentions(triple.span, self.text)):
                kept.append(triple)
            else:
                warn_once(f"{self.first.path}: rows that repeat a triple of their message count once.")
        return tuple(kept)


def refuse_row_numbers(messages: Sequence[tuple[Hashable, SheetLabels]]) -> None:
    """Stop at a sheet whose `id` cuts each message into several of one triple. Each comes with its direction and group.

    Equal messages do occur under their own ids. But then some id has several triples, or the sheet gives one label to
    each message: its equal messages have the same Span, and need not be neighbours.
    """
    named = [(context, labels, set(labels.agreed())) for context, labels in messages if labels.named]
    if any(len(triples) > 1 for _, _, triples in named):
        return
    latest: dict[Hashable, tuple[int, Row, Triple]] = {}
    for at, (context, labels, triples) in enumerate(named):
        for triple in triples:
            key = labels.text.strip(), context
            before, row, other = latest.get(key, (at, labels.first, triple))
            if other != triple and (other.span != triple.span or before == at - 1):
                raise labels.first.error(
                    f"conflicts with row {row.number}, which has the same text under another `id` and another triple. "
                    "`id` seems to number the rows: remove that column, or give the rows of a message one `id`. "
                    "If they are separate messages, make their labels agree."
                )
            latest[key] = at, labels.first, triple


def _place(row: Row) -> Row:
    """Enough of a row to name it in an error."""
    return Row(row.path, row.number, {})


@lru_cache(maxsize=16)
def _annotator_column(columns: tuple[str, ...]) -> str:
    return next(filter(_ANNOTATOR.fullmatch, columns), "")


def _mentions(span: str, text: str) -> int:
    return len(re.findall(rf"(?<!\w){re.escape(span)}(?!\w)", text))
