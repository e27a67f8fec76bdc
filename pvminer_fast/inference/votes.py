"""One reply from several samples."""

from collections import Counter
from collections.abc import Sequence

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, parse_output


def vote(samples: Sequence[Reply]) -> Reply:
    """The sample whose triples agree best with the others'. A triple's confidence is the share of samples with it."""
    triples = [dict.fromkeys(parse_output(sample.output).triples) for sample in samples]
    votes = Counter(triple for own in triples for triple in own)
    best = max(
        range(len(samples)), key=lambda at: (not samples[at].cut_off, sum(_f1(triples[at], own) for own in triples))
    )
    shares = {triple: votes[triple] / len(samples) for triple in triples[best]}
    return Reply(samples[best].output, samples[best].cut_off, shares, tuple(samples))


def _f1(first: dict[Triple, None], second: dict[Triple, None]) -> float:
    return 2 * len(first.keys() & second.keys()) / (len(first) + len(second)) if first or second else 1.0
