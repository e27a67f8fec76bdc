"""Triples, the JSON answer that holds them, and what can be read from a reply that is not quite one."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import json_repair

from pvminer_fast.annotations.spans import Place
from pvminer_fast.annotations.spans import locate as locate

NO_SUB_CODE = "None"
KEYS = ("Code", "Sub-code", "Span")
MIN_JACCARD = 0.6
_MAX_MENDED = 4000  # characters of one object; json-repair promises no linear time

_KEY_OF = {key.replace("-", "").lower(): key for key in KEYS}
_OPEN_STRING = r'"(?:[^"\\]|\\.)*+'
# An object with no other inside it, short of its last brace. A backslash outside a string ends the search, so that
# the time stays linear.
_FLAT = rf'\{{\s*+{_OPEN_STRING}"(?:[^{{}}"\\]|{_OPEN_STRING}")*+'
_FLAT_OBJECT = re.compile(_FLAT + r"\}", re.DOTALL)
_CUT_OBJECT = re.compile(rf"{_FLAT}(?:{_OPEN_STRING}\\?)?\Z", re.DOTALL)
# In near-JSON a string has any of three kinds of quotes, and one that is not followed by punctuation is part of it.
_NEAR_STRING = "|".join(
    rf"{first}(?:[^{last}\\]|\\.|{last}(?!\s*+[,:}}]))*+{last}" for first, last in ('""', "''", "\u201c\u201d")
)
_NEAR_OBJECT = re.compile(rf"""\{{(?:{_NEAR_STRING}|[^{{}}"'\u201c])*+\}}""", re.DOTALL)
_OPENING = re.compile(r"""\{\s*+["'\u201c]?[\w -]{1,40}+["'\u201d]?\s*+:""")
_MEMBER = re.compile(rf"({_NEAR_STRING}|[\w-]++)(?:\s*+:\s*+({_NEAR_STRING}))?", re.DOTALL)
_SPAN_OR_END_OF_THINKING = re.compile(r'"Span": ?"(?:[^"\\\n]|\\.)*+(?:"|\\?\Z)|(</think>)')


class Triple(NamedTuple):
    code: str
    sub_code: str
    span: str

    def as_json(self) -> dict[str, str]:
        return dict(zip(KEYS, self, strict=True))


class Mark(NamedTuple):
    """A triple, and where its Span starts in the message if that is known."""

    triple: Triple
    start: int | None = None


class Output(NamedTuple):
    """What could be read from a model's reply."""

    triples: tuple[Triple, ...]
    valid_json: bool


def spans_overlap(gold: Triple, predicted: Triple) -> bool:
    """The paper's relaxed match: one set of lower-case words contains the other, or they mostly coincide."""
    first, second = set(gold.span.lower().split()), set(predicted.span.lower().split())
    if not first or not second:
        return False
    return first <= second or second <= first or len(first & second) / len(first | second) >= MIN_JACCARD


def label_of(code: str, sub_code: str, mark: str = ": ") -> str:
    return code if sub_code == NO_SUB_CODE else code + mark + sub_code


def serialise(triples: Iterable[Triple]) -> str:
    """The one form of every answer that we build, so that white space never tells gold from rejected."""
    return json.dumps({"results": [triple.as_json() for triple in triples]}, ensure_ascii=False)


def parse_output(output: str) -> Output:
    """Read what follows a reply's thinking. If that is no answer in valid JSON, it gives every complete triple."""
    answer = _loads(output) or _loads(output[answer_start(output) :])
    results = answer.get("results") if isinstance(answer, dict) else None
    if not isinstance(results, list):
        return Output(tuple(triple for triple, _ in _scan(output)), False)
    triples = tuple(filter(None, map(_as_triple, results)))
    return Output(triples, len(triples) == len(results) and all(item.keys() >= set(KEYS) for item in results))


def answer_start(output: str) -> int:
    """Where a reply's thinking ends. The prompt may have opened it, and a cut-off reply may never close it."""
    ends = [found.end() for found in _SPAN_OR_END_OF_THINKING.finditer(output) if found[1]]
    start = ends[-1] if ends else 0
    return len(output) if output[start:].lstrip().startswith("<think>") else start


def value_places(output: str) -> Iterator[tuple[Triple, list[Place]]]:
    """Each complete triple whose Span is in quotes, and where the characters between its values' quotes lie."""
    for triple, place in _scan(output):
        values = {_key(member[1]): member.span(2) for member in _MEMBER.finditer(output, *place) if member[2]}
        if "Span" in values:
            yield triple, [(start + 1, end - 1) for key, (start, end) in values.items() if key and end - start > 2]


def _scan(output: str) -> Iterator[tuple[Triple, Place]]:
    """Only an object that the model closed is mended, so a Span that was cut off is never completed."""
    end, within_cut = answer_start(output), False
    openings = [found.start() for found in _OPENING.finditer(output, end)]
    for start, following in pairwise([*openings, len(output)]):
        if start < end:
            continue
        found = _FLAT_OBJECT.match(output, start)
        item = found and _loads(found[0])
        if not item and not within_cut:
            found = _NEAR_OBJECT.match(output, start, min(following, start + _MAX_MENDED))
            item = found and _mended(found[0])
            within_cut = not found and bool(_CUT_OBJECT.match(output, start))  # what follows may be a Span's text
        if found and item:
            end = found.end()
            if triple := _as_triple(item):
                yield triple, found.span()


def _loads(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _mended(text: str) -> Any:
    with suppress(ValueError):  # nested too deeply
        return _loads(json_repair.repair_json(text))
    return None


@lru_cache(maxsize=256)
def _key(name: str) -> str | None:
    return _KEY_OF.get(re.sub(r"[\W_]", "", name).lower())


def _as_triple(item: Any) -> Triple | None:
    match {_key(name): value for name, value in item.items()} | item if isinstance(item, dict) else None:
        case {"Code": str(code), "Sub-code": str() | None as sub_code, "Span": str(span)}:
            return Triple(code, sub_code or NO_SUB_CODE, span)
    return None
