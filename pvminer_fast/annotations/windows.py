"""Cutting a long document at sentence ends into overlapping windows, each a message of its own."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.spans import Place

_OVERLAP = 5  # a window repeats about this part of its size from the one before
_SENTENCE_END = re.compile(r"""[.!?\u2026]["')\]\u201d\u2019]*+\s++|[\u3002\uff01\uff1f]\s*+|\n\s*+""")
_WORD_END = re.compile(r"\s++")


def cut(text: str, size: int, spans: Iterable[Place] = ()) -> list[Place]:
    """Windows of at most `size` characters, in order. A span that lies whole in none gets a further one around it."""
    found, start = [], 0
    while start + size < len(text):
        stop = max(_ends(text, start + size // 2, start + size), default=start + size)
        found.append((start, stop))
        back = stop - size // _OVERLAP
        start = min((end for end in _ends(text, back, stop - 1, stop)), default=back)
    found.append((start, len(text)))
    firsts, further = [first for first, _ in found], list[Place]()
    for start, stop in sorted(spans):
        if found[bisect_right(firsts, start) - 1][1] < stop and not (further and further[-1][1] >= stop):
            room = max(0, size - stop + start) // 2
            first = min(_ends(text, max(0, start - room), start), default=start)
            further.append((first, max(_ends(text, stop - 1, stop + room), default=stop)))
    return sorted(found + further)


def _ends(text: str, first: int, last: int, without: int | None = None) -> list[int]:
    """Of the sentences between two offsets, or if there are none, of the words."""
    for pattern in (_SENTENCE_END, _WORD_END):
        if ends := [found.end() for found in pattern.finditer(text, first, without or last) if found.end() <= last]:
            return ends
    return []


def is_document(message: Message, size: int | None) -> bool:
    return size is not None and len(message.text) > size and not message.query_blocks


def windows(message: Message, size: int | None) -> Iterator[tuple[Place, Message]]:
    """Each has the triples whose Spans it touches, cut to fit. A message that is short enough is its own window."""
    if size is None or not is_document(message, size):
        yield (0, len(message.text)), message
        return
    text = message.text
    placed = sorted(
        ((place, one) for place, one in zip(message.places, message.triples, strict=True) if place),
        key=lambda each: each[0][0],
    )
    starts, longest = [place[0] for place, _ in placed], max((stop - start for (start, stop), _ in placed), default=0)
    for number, (first, last) in enumerate(cut(text, size, (place for place, _ in placed)), 1):
        near = placed[bisect_left(starts, first - longest) : bisect_left(starts, last)]
        pieces = (one._replace(span=text[max(first, start) : min(last, stop)].strip()) for (start, stop), one in near)
        if text[first:last].strip():
            names: dict[str, Any] = {name: f"{getattr(message, name)}, window {number}" for name in ("id", "place")}
            triples = tuple(piece for piece in pieces if piece.span)
            yield (
                (first, last),
                replace(message, text=text[first:last], triples=triples, starts=(), versions=(), **names),
            )


def in_windows(messages: Iterable[Message], size: int | None) -> Iterator[Message]:
    return (window for message in messages for _, window in windows(message, size))
