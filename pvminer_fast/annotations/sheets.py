"""A message's triples from its rows, which may repeat or contradict each other, or come from several annotators."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache

from pvminer_fast.annotations.annotators import annotator_of
from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.labels import check_count
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import Mark, Triple


class Labels:
    """The triples of one message, by annotator. In a sheet, each row adds to them."""

    __slots__ = ("_annotator", "_given", "_invalid", "first", "in_sheet", "named", "ours", "text")

    def __init__(self, first: Row, text: str, in_sheet: bool) -> None:
        self.first, self.text, self.in_sheet, self.named = _place(first), text, in_sheet, bool(first.name("id"))
        self.ours = "format_version" in first  # so its ids are those of messages
        self._annotator = ""  # in a sheet, a blank cell means the one above
        self._given: dict[str, tuple[Row, list[Mark]]] = {}  # with the annotator's first row
        self._invalid: frozenset[Mark] = frozenset()

    def add(self, row: Row, marks: list[Mark], *, invalid: bool = False) -> None:
        """`invalid` marks are a model's, and count as often as it gave them."""
        self._annotator = annotator_of(row) or (self._annotator if self.in_sheet else "")
        self._invalid |= frozenset(marks if invalid else ())
        if self.in_sheet or self._annotator not in self._given:
            _, given = self._given.setdefault(self._annotator, (_place(row), []))
            given += marks
            check_count(row, len(given), self.text)
        elif sorted(one.triple for one in marks) != sorted(one.triple for one in self._given[self._annotator][1]):
            raise row.error("conflicts with an earlier row of the same `id` and text, whose triples differ. Keep one.")
        else:
            warn_once(f"{row.path}: rows that repeat an earlier `id` and its message count once.")

    def versions(self) -> dict[str, tuple[Row, list[Mark]]]:
        if not self.in_sheet:
            return self._given
        found = {name: (row, self._once(given)) for name, (row, given) in self._given.items() if name or given}
        return found or {"": (self.first, [])}

    def _once(self, marks: list[Mark]) -> list[Mark]:
        """Without repeats, other than a row for each mention of a Span under one id."""
        seen, kept, mentions = Counter[Mark](), [], cache(self._mentions)
        for mark in marks:
            seen[mark] += 1
            again = seen[mark] > 1 and mark not in self._invalid
            if not again or (self.named and mark.start is None and seen[mark] <= mentions(mark.triple.span)):
                kept.append(mark)
            else:
                warn_once(f"{self.first.path}: rows that repeat a triple of their message count once.")
        return kept

    def _mentions(self, span: str) -> int:
        return len(re.findall(rf"(?<!\w){re.escape(span)}(?!\w)", self.text))


def refuse_row_numbers(messages: Sequence[tuple[Hashable, Labels, Sequence[Triple]]]) -> None:
    """Stop at a sheet whose `id` cuts each message into several of one triple.

    Each comes with its direction, group and context, and with its triples.

    Equal messages do occur under their own ids. But then some id has several triples, or the sheet gives one label to
    each message: its equal messages have the same Span, and need not be neighbours.
    """
    named = [(context, labels, set(triples)) for context, labels, triples in messages if labels.named]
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
