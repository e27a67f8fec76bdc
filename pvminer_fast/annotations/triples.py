"""Triples, the JSON answer that holds them, and where a Span lies in its message."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

NO_SUB_CODE = "None"
KEYS = ("Code", "Sub-code", "Span")

_STRING = r'"(?:[^"\\]|\\.)*+"'
# An object with no other inside it. A quote must follow the brace, so that braces in prose start no search, and a
# backslash outside a string ends one, so that the time stays linear.
_FLAT_OBJECT = re.compile(rf'\{{\s*+{_STRING}(?:[^{{}}"\\]|{_STRING})*+\}}', re.DOTALL)
_LOOKALIKES = ("'\u2018\u2019\u02bc", '"\u201c\u201d\u201e', "-\u2010\u2011\u2013\u2014\u2212")
_PLAIN = str.maketrans({character: group[0] for group in _LOOKALIKES for character in group})
_CASELESS = str.maketrans(
    "\u0130\u03a3\u03c2", "i\u03c3\u03c3"
)  # the letters that `lower` lengthens or takes by context


class Triple(NamedTuple):
    code: str
    sub_code: str
    span: str

    def as_json(self) -> dict[str, str]:
        return dict(zip(KEYS, self, strict=True))


class Output(NamedTuple):
    """What could be read from a model's reply."""

    triples: tuple[Triple, ...]
    valid_json: bool


def serialise(triples: Iterable[Triple]) -> str:
    """The one form of every answer that we build, so that white space never tells gold from rejected."""
    return json.dumps({"results": [triple.as_json() for triple in triples]}, ensure_ascii=False)


def parse_output(output: str) -> Output:
    """Read a model's reply. One that is not an answer in valid JSON gives every complete triple in it."""
    answer = _loads(output)
    results = answer.get("results") if isinstance(answer, dict) else None
    items = results if isinstance(results, list) else [_loads(found) for found in _FLAT_OBJECT.findall(output)]
    triples = tuple(filter(None, map(_as_triple, items)))
    return Output(triples, isinstance(results, list) and len(triples) == len(results))


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _as_triple(item: Any) -> Triple | None:
    match item:
        case {"Code": str(code), "Sub-code": str() | None as sub_code, "Span": str(span)}:
            return Triple(code, sub_code or NO_SUB_CODE, span)
    return None


def locate(span: str, text: str) -> tuple[int, int] | None:
    """Character offsets of `span` in `text`: verbatim, or else up to case, white space and typographic marks."""
    if not span.strip():
        return None
    for form in (span, unicodedata.normalize("NFC", span), unicodedata.normalize("NFD", span)):
        if (start := text.find(form)) >= 0:
            return start, start + len(form)
    wanted, plain = (" ".join(one.translate(_PLAIN).split()) for one in (span, text))
    if (start := plain.find(wanted)) < 0:
        start = plain.translate(_CASELESS).lower().find(wanted.translate(_CASELESS).lower())
    if start < 0:
        return None
    # `plain` has one character for each of a word's in `text`, and one for the white space after it.
    places = [place for word in re.finditer(r"\S+", text) for place in range(word.start(), word.end() + 1)]
    return places[start], places[start + len(wanted) - 1] + 1
