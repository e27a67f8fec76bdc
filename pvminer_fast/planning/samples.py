"""Stand-ins for the samples of `reward`, which are not known before it runs."""

from dataclasses import replace

import numpy as np

from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import Answer, TokenizedExample

TOKENS_A_PASS = 5  # assumed: what drafts let an answer write


def with_samples(example: TokenizedExample, count: int) -> TokenizedExample:
    """Assumed: each is as long as the gold answer, and they leave it at evenly spaced places."""
    ids, roles = example.answers[0]
    edits = (np.where(np.arange(len(ids)) == at * len(ids) // count, ids + 1 + at, ids) for at in range(count))
    return replace(example, answers=tuple(Answer(own, roles) for own in edits), advantages=(1.0,) * count)


def sampling_passes(examples: Examples) -> float:
    """A step waits for its longest sample. Assumed: that has twice the mean length."""
    return 2 * float(np.mean([len(example.answers[0].ids) for example in examples])) / TOKENS_A_PASS
