"""Where a Span lies in its message."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, repeat

import regex

Place = tuple[int, int]  # character offsets

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_LETTER = regex.compile(f"[{_UNSPACED}]")
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]"
_WITHIN_A_WORD = regex.compile(rf"(?V1)(?<={_LETTER}){_LETTER}")
_UNIT = regex.compile(r"\s+|\X")  # white space, or a letter with its accents
_LOOKALIKES = ("'\u2018\u2019\u02bc", '"\u201c\u201d\u201e', "-\u2010\u2011\u2013\u2014\u2212")
_PLAIN = str.maketrans({character: group[0] for group in _LOOKALIKES for character in group})
_CASELESS = str.maketrans("\u0130\u03a3\u03c2", "i\u03c3\u03c3")  # `lower` lengthens these or takes them by context


def compose(text: str) -> str:
    """One spelling for the two ways in which Unicode stores an accent."""
    return unicodedata.normalize("NFC", text)


def bare(text: str) -> str:
    """What is left of a text however it is retyped: without case, white space and typographic marks."""
    return _caseless("".join(text.split()))


def is_unspaced(span: str) -> bool:
    """Whether most of its letters are of a script that puts no spaces between words, such as Chinese or Thai."""
    return 2 * len(_UNSPACED_LETTER.findall(span)) > sum(map(str.isalpha, span))


def locate(span: str, text: str) -> Place | None:
    """The first of the places where `span` fits `text` best."""
    return next(_best_places(span, text), None)


def locate_in_order(spans: Iterable[str], text: str, starts: Iterable[int | None] = ()) -> list[Place | None]:
    """A place for each Span of an answer: if it can, one that no earlier Span has, and after the one before.

    A Span that stands at its entry of `starts` needs no search.
    """
    found: list[Place | None] = []
    taken: set[Place] = set()
    end = 0
    for span, start in zip(spans, chain(starts, repeat(None)), strict=False):
        chosen = stands_at(span, text, start)
        if not chosen and (following := _next_whole(span, text, end)) not in taken:
            chosen = following
        chosen = chosen or min(
            _best_places(span, text), key=lambda place: (place in taken, place[0] < end), default=None
        )
        found.append(chosen)
        if chosen:
            taken.add(chosen)
            end = chosen[1]
    return found


def stands_at(span: str, text: str, start: int | None) -> Place | None:
    return (start, start + len(span)) if start is not None and span.strip() and text.startswith(span, start) else None


def _next_whole(span: str, text: str, start: int) -> Place | None:
    """The usual case, which in a long document saves going through all the places before it."""
    place = stands_at(span, text, at) if (at := text.find(span, start)) >= 0 else None
    return place if place and not any(_WITHIN_A_WORD.match(text, edge) for edge in place) else None


def _best_places(span: str, text: str) -> Iterator[Place]:
    """Whole words come before pieces of words. Among either, the spelling closest to the Span's comes first."""
    for whole_words in (True, False) if span.strip() else ():
        for places in _by_spelling(span, text):
            found = False
            for place in places:
                if not (whole_words and any(_WITHIN_A_WORD.match(text, edge) for edge in place)):
                    found = True
                    yield place
            if found:
                return


def _by_spelling(span: str, text: str) -> Iterator[Iterator[Place]]:
    yield _occurrences(span, text)
    for respell in (compose, _plain, _caseless):
        (wanted, _), (spelt, origin) = _respelt(span.strip(), respell), _respelt(text, respell)
        found = _occurrences(wanted, spelt)
        yield ((origin[start], origin[end]) for start, end in found if start in origin and end in origin)


def _occurrences(wanted: str, text: str) -> Iterator[Place]:
    start = -1
    while (start := text.find(wanted, start + 1)) >= 0:
        yield start, start + len(wanted)


def _plain(unit: str) -> str:
    return " " if unit.isspace() else compose(unit).translate(_PLAIN)


def _caseless(unit: str) -> str:
    return _plain(unit).translate(_CASELESS).lower()


@lru_cache(maxsize=8)
def _respelt(text: str, respell: Callable[[str], str]) -> tuple[str, dict[int, int]]:
    """The text with each unit respelt, and for each offset between two units of that, the offset in `text`."""
    pieces, origin, size = [], {0: 0}, 0
    for unit in _UNIT.finditer(text):
        pieces.append(respell(unit[0]))
        size += len(pieces[-1])
        origin[size] = unit.end()
    return "".join(pieces), origin
