"""How sure the model was of each triple: the probability of its Code, Sub-code and Span tokens together."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import compress

from tokenizers import Tokenizer

from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple, parse_output
from pvminer_fast.batching.roles import Role, Value, find_values, token_roles

Offsets = list[tuple[int, int]]


def spell(tokenizer: Tokenizer, tokens: Sequence[int]) -> tuple[str, Offsets]:
    """The tokens' text and each one's character offsets. The tokens of a split character share theirs.

    `tokenizers`' DecodeStream would do, but raises on invalid bytes, which an unconstrained model can write.
    """
    anchor = tokenizer.encode("a", add_special_tokens=False).ids  # a decoder may drop a space at the very start
    skipped = len(tokenizer.decode(anchor))
    text, offsets = "", Offsets()
    for stop in range(1, len(tokens) + 1):
        piece = tokenizer.decode([*anchor, *tokens[len(offsets) : stop]], skip_special_tokens=False)[skipped:]
        if not piece.endswith("\ufffd") or stop == len(tokens):
            offsets += [(len(text), len(text) + len(piece))] * (stop - len(offsets))
            text += piece
    return text, offsets


def confidences(text: str, offsets: Offsets, logprobs: Sequence[float]) -> dict[Triple, float]:
    """Of each whole triple in a reply, in order, where it first stands."""
    found: dict[Triple, float] = {}
    for values in _by_triple(find_values(text)):
        try:
            fields = {role: json.loads(text[start - 1 : stop + 1]) for role, start, stop in values}
        except ValueError:  # a bad escape, or a string that was cut off
            continue
        triple = Triple(fields.get(Role.CODE, ""), fields.get(Role.SUB_CODE, NO_SUB_CODE), fields.get(Role.SPAN, ""))
        found.setdefault(triple, math.exp(sum(compress(logprobs, token_roles(values, offsets)))))
    return {triple: found[triple] for triple in parse_output(text).triples if triple in found}


def _by_triple(values: Sequence[Value]) -> Iterator[list[Value]]:
    """A role that comes again starts the next triple."""
    group: list[Value] = []
    for value in values:
        if any(value[0] is role for role, _, _ in group):
            yield group
            group = []
        group.append(value)
    if group:
        yield group
