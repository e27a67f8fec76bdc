"""Which tokens of an answer spell a Code, a Sub-code or a Span."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from enum import IntFlag
from functools import lru_cache
from operator import itemgetter

import numpy as np

from pvminer_fast.annotations.example import split_reasoning


class Role(IntFlag):
    """Bits, as a token can overlap two values. Scaffolding has none."""

    CODE = 1
    SUB_CODE = 2
    SPAN = 4


Value = tuple[Role, int, int]  # and where the characters between its quotes start and stop

Piece = tuple[str, bool]  # of an answer, and whether it opens with a Span's value

_KEYS = {"code": Role.CODE, "subcode": Role.SUB_CODE, "span": Role.SPAN}
_STRING = r'"((?:[^"\\]++|\\.)*+)"?'  # the closing quote is missing in a cut-off answer
_MEMBER = re.compile(rf"{_STRING}(?:\s*+:\s*+{_STRING})?", re.DOTALL)
_CLOSED = r'"(?:[^"\\]++|\\.)*+"'
_TRIPLE = re.compile(
    rf'((?:\A\{{"results": \[| )\{{"Code": {_CLOSED}, "Sub-code": {_CLOSED}, "Span":)( {_CLOSED}\}}(?:,|\]\}}))',
    re.DOTALL,
)
_START, _STOP = itemgetter(0), itemgetter(1)


@lru_cache(maxsize=256)
def _role_of(key: str) -> Role | None:
    return _KEYS.get(re.sub("[-_ ]", "", key).lower())


def find_values(answer: str) -> list[Value]:
    """Walk the JSON strings in order, so that text inside a Span is never taken for a key."""
    opening = answer.find("{", len(answer) - len(split_reasoning(answer)[1]))  # a draft in the reasoning has no role
    members = _MEMBER.finditer(answer, opening) if opening >= 0 else ()
    return [(role, *member.span(2)) for member in members if member[2] and (role := _role_of(member[1]))]


def split_answer(answer: str) -> list[Piece]:
    """An answer in our one-line form as each triple's labels and then its Span. Any other answer is one piece."""
    pieces: list[Piece] = []
    end = 0
    while triple := _TRIPLE.match(answer, end):
        pieces += (triple[1], False), (triple[2], True)
        end = triple.end()
    return pieces if pieces and end == len(answer) else [(answer, False)]


def piece_values(piece: Piece) -> list[Value]:
    text, is_span = piece
    if not is_span:
        return find_values(text)
    start, stop = text.index('"') + 1, text.rindex('"')
    return [(Role.SPAN, start, stop)] if start < stop else []


def token_roles(values: Sequence[Value], offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """uint8 role bits for tokens with these character offsets."""
    roles = bytearray(len(offsets))
    for role, start, stop in values:
        first, last = bisect_right(offsets, start, key=_STOP), bisect_left(offsets, stop, key=_START)
        if first < last:
            roles[first] |= int(role)  # only its first token can also belong to the value before
            roles[first + 1 : last] = bytes([role]) * (last - first - 1)
    return np.frombuffer(roles, np.uint8)
