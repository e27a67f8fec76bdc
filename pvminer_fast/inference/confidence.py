"""How sure the model was of each triple: the probability of its Code, Sub-code and Span tokens together."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

from tokenizers import Tokenizer

from pvminer_fast.annotations.triples import Triple, parse_output, value_places
from pvminer_fast.batching.roles import Role, token_roles

Offsets = list[tuple[int, int]]


class Speller:
    """The text of tokens, and each one's character offsets. The tokens of a split character share theirs.

    `tokenizers`' DecodeStream would do, but raises on invalid bytes, which an unconstrained model can write.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        anchor = tokenizer.encode("a", add_special_tokens=False).ids  # a decoder may drop a space at the very start
        skipped = len(tokenizer.decode(anchor))
        self._piece = lru_cache(1 << 16)(lambda *tokens: tokenizer.decode([*anchor, *tokens], False)[skipped:])

    def __call__(self, tokens: Sequence[int]) -> tuple[str, Offsets]:
        text, offsets = "", Offsets()
        for stop in range(1, len(tokens) + 1):
            piece = self._piece(*tokens[len(offsets) : stop])
            if not piece.endswith("\ufffd") or stop == len(tokens):
                offsets += [(len(text), len(text) + len(piece))] * (stop - len(offsets))
                text += piece
        return text, offsets


def confidences(text: str, offsets: Offsets, logprobs: Sequence[float]) -> dict[Triple, float]:
    """Of each triple that `parse_output` keeps, in order, where it first stands in the answer."""
    found: dict[Triple, float] = {}
    for triple, places in value_places(text):
        in_a_value = token_roles([(Role.SPAN, *place) for place in sorted(places)], offsets)
        found.setdefault(triple, math.exp(sum(compress(logprobs, in_a_value))))
    return {triple: found[triple] for triple in parse_output(text).triples if triple in found}
