"""The counts behind each F1 score, for one message. Scores, rewards and votes all rest on them."""

from collections.abc import Sequence, Set

import numpy as np
from numpy.typing import NDArray

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import match
from pvminer_fast.annotations.spans import is_unspaced
from pvminer_fast.annotations.triples import Triple, spans_overlap

Tallies = NDArray[np.float64]  # the last axis is (right, predicted, gold)


def tally(gold: Sequence[Triple], predicted: Sequence[Triple], codebook: Codebook) -> Tallies:
    """A row for each of `METRICS`. The triples of both sides must be `comparable`."""
    with_span = [triple for triple in predicted if triple.span.strip()]
    spans = len(match(gold, with_span, spans_overlap)), len(with_span), len(gold)
    of_labels = map(compare, labels(gold, codebook), labels(predicted, codebook))
    return np.array([*of_labels, spans, compare(set(gold), set(predicted))], np.float64)


def labels(triples: Sequence[Triple], codebook: Codebook) -> tuple[set[str], set[str]]:
    """The Codes and the Sub-codes that count: those of the codebook."""
    codes, sub_codes = {triple.code for triple in triples}, {triple.sub_code for triple in triples}
    return codes & codebook.codes.keys(), sub_codes.intersection(codebook.sub_codes)


def compare(gold: Set[str | Triple], predicted: Set[str | Triple]) -> tuple[int, int, int]:
    return len(gold & predicted), len(predicted), len(gold)


def f1(tallies: Tallies) -> Tallies:
    return 2 * tallies[..., 0] / np.maximum(1, tallies[..., 1] + tallies[..., 2])


def limits(gold: Sequence[Triple], codebook: Codebook) -> tuple[set[str], dict[str, str]]:
    """The scores that do not apply to a data set with these triples, and notes on scores."""
    left_out, notes = set(), {}
    if {triple.sub_code for triple in gold}.isdisjoint(codebook.sub_codes):
        left_out.add("sub_code")
        notes["sub_code"] = "The Sub-code score does not apply: no gold triple has a Sub-code of the codebook."
    if unspaced := sum(is_unspaced(triple.span) for triple in gold):
        if 2 * unspaced >= len(gold):
            left_out.add("span")
        notes["span"] = (
            f"The Span score {'does not apply' if 'span' in left_out else 'is stricter than usual'}: it compares "
            f"words, and {unspaced:,} of {len(gold):,} gold Spans are in a script without spaces between words."
        )
    return left_out, notes
