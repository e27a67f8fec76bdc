"""The `reward` objective: how much better each sampled answer scores than its message's other samples.

The loss is minus the mean, over samples, of this advantage times the answer's log-prob. docs/method.md derives it.
"""

from collections.abc import Set

import numpy as np

from pvminer_fast.annotations.scores import METRICS
from pvminer_fast.annotations.tallies import Tallies, f1

CLIP, CUT_OFF_COST = 3.0, 1.0


def rewards(tallies: Tallies, cut_off: np.ndarray, totals: Tallies, left_out: Set[str]) -> np.ndarray:
    """What each answer adds to the mean micro-F1, up to a factor and a term that its message fixes.

    `tallies` is [..., metrics, 3], and `totals` their sum over every sample so far.
    """
    applies = np.array([name not in left_out for name in METRICS])
    tallies, totals = tallies[..., applies, :], totals[applies]
    sizes = np.maximum(1, totals[:, 1] + totals[:, 2])
    terms = (2 * tallies[..., 0] - f1(totals) * tallies[..., 1]) / (sizes / sizes.mean())
    return terms.mean(-1) - CUT_OFF_COST * cut_off


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Of [messages, samples]. Where a message's samples score alike, they are exactly 0."""
    centred = rewards - rewards[:, :1]
    return np.clip(centred - centred.mean(1, keepdims=True), -CLIP, CLIP)
