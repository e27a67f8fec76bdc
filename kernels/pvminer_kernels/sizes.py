"""How much the kernels work on at once. It imports no torch, so that a memory model can read it."""

from itertools import pairwise

import numpy as np

CPU_RUN, GPU_RUN = 2**19, 2**24  # elements that the PyTorch norm and activation take at a time
ATTENTION_RUN = 256  # queries that the PyTorch attention takes at a time
HEAD_SCRATCH = 208 * 2**20  # bytes for the Triton head's chunk of logits
SCRATCH_LOGITS = 24 * 2**20  # in the PyTorch head's chunk; each is held in fp32 and in the input's type
CHUNK_SIZES = (1, 4, 16, 64)  # tokens that the gated delta rule takes at a time
PAGE = 64  # tokens whose keys and values the decoder stores together; every attention tile divides it


def padded_size(size: int, least: int, steps: int) -> int:
    """Rounded up to a multiple of `least`, and to one of `steps` sizes between a power of two and the next."""
    return size + -size % max(least, 2 ** size.bit_length() // (2 * steps))


def query_runs(queries: np.ndarray, lead: int, length: int = ATTENTION_RUN) -> list[tuple[int, int]]:
    """The queries after the `lead`. A run spans no long gap, as those before it would be scored against its keys."""
    gaps = np.flatnonzero(np.diff(queries[lead:]) > 2 * length) + lead + 1
    parts = pairwise([lead, *gaps.tolist(), len(queries)])
    return [(at, min(at + length, stop)) for start, stop in parts for at in range(start, stop, length)]


def unmasked_keys(subtree_end: np.ndarray, first: int, last: int) -> int:
    """The tree's first tokens, that all from `first` to `last` see, if they are enough for a call of their own."""
    count = int((np.minimum.accumulate(subtree_end[:first]) > last).sum())
    return count if count >= ATTENTION_RUN else 0
