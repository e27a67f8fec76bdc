"""Triples, the JSON answer that holds them, and where a Span lies in its message."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

NO_SUB_CODE = "None"
KEYS = ("Code", "Sub-code", "Span")

_STRING = r'"(?:[^"\\]|\\.)*+"'
# An object with no other inside it. A quote must follow the brace, so that braces in prose start no search.
_FLAT_OBJECT = re.compile(rf'\{{\s*+{_STRING}(?:[^{{}}"]|{_STRING})*+\}}', re.DOTALL)
_LOOKALIKES = ("'\u2018\u2019\u02bc", '"\u201c\u201d\u201e', "-\u2010\u2011\u2013\u2014\u2212")
_ANY_LOOKALIKE = {character: f"[{group}]" for group in _LOOKALIKES for character in group}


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
    words = ("".join(_ANY_LOOKALIKE.get(letter) or re.escape(letter) for letter in word) for word in span.split())
    pattern = r"\s+".join(words)
    found = re.search(pattern, text) or re.search(pattern, text, re.IGNORECASE)
    return found.span() if found else None
