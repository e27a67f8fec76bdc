"""Which tokens of an answer spell a Code, a Sub-code or a Span."""

import re
from collections.abc import Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np


class Role(IntFlag):
    """Bits, as a token can overlap two values. Scaffolding has none."""

    CODE = 1
    SUB_CODE = 2
    SPAN = 4


class Value(NamedTuple):
    """The characters between a value's quotes."""

    role: Role
    start: int
    stop: int


_KEYS = {"code": Role.CODE, "subcode": Role.SUB_CODE, "span": Role.SPAN}
_STRING = r'"((?:[^"\\]++|\\.)*+)"?'  # the closing quote is missing in a cut-off answer
_MEMBER = re.compile(rf"{_STRING}(?:\s*+:\s*+{_STRING})?", re.DOTALL)
_SEPARATORS = str.maketrans("", "", "-_ ")


def find_values(answer: str) -> list[Value]:
    """Walk the JSON strings in order, so that text inside a Span is never taken for a key."""
    opening = answer.find("{")
    members = _MEMBER.finditer(answer, opening) if opening >= 0 else ()
    roles = ((_KEYS.get(member[1].lower().translate(_SEPARATORS)), member) for member in members if member[2])
    return [Value(role, *member.span(2)) for role, member in roles if role]


def token_roles(values: Sequence[Value], offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """uint8 role bits for tokens with these character offsets, and for the end-of-turn token after them."""
    roles = np.zeros(len(offsets) + 1, np.uint8)
    if values:
        starts, stops = zip(*offsets, strict=True)
        firsts = np.searchsorted(stops, [value.start for value in values], side="right")
        lasts = np.searchsorted(starts, [value.stop for value in values], side="left")
        for value, first, last in zip(values, firsts, lasts, strict=True):
            roles[first:last] |= int(value.role)
    return roles
