"""One reply from several samples."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import all_comparable
from pvminer_fast.annotations.predictions import Reply, document_reply
from pvminer_fast.annotations.tallies import tally
from pvminer_fast.annotations.triples import Triple, parse_output, serialise
from pvminer_fast.config.pipeline import AGREEMENT, VoteRule

_Answer = tuple[Triple, ...]


def vote(samples: Sequence[Reply], codebook: Codebook, rule: VoteRule = AGREEMENT) -> Reply:
    """The sample that agrees best with the others, or the triples that at least the share `rule` of them hold.

    A triple's confidence is the share of samples with it.
    """
    read = {output: tuple(parse_output(output).triples) for output in {sample.output for sample in samples}}
    answers = [read[sample.output] for sample in samples]
    votes = Counter(triple for answer in answers for triple in dict.fromkeys(answer))
    shares = {triple: count / len(samples) for triple, count in votes.items()}
    if isinstance(rule, str):
        agreement = _agreement(Counter(answers), codebook)
        best = max(samples, key=lambda sample: (not sample.cut_off, agreement[read[sample.output]]))
        return Reply(
            best.output, best.cut_off, {triple: shares[triple] for triple in read[best.output]}, tuple(samples)
        )
    kept = sorted((triple for triple, share in shares.items() if share >= rule), key=lambda one: _place(one, answers))
    cut_off = 2 * sum(bool(sample.cut_off) for sample in samples) > len(samples)
    return Reply(serialise(kept), cut_off, {triple: shares[triple] for triple in kept}, tuple(samples))


def vote_again(reply: Reply, text: str, codebook: Codebook, rule: VoteRule) -> Reply:
    """On a stored reply's samples, if it has any. A document's are those of its windows."""
    if reply.windows:
        return document_reply(text, [(place, vote_again(own, "", codebook, rule)) for place, own in reply.windows])
    return vote(reply.samples, codebook, rule) if reply.samples else reply


def _agreement(counts: Counter[_Answer], codebook: Codebook) -> dict[_Answer, Fraction]:
    """Each answer's F1 scores, summed over the metrics and all samples. Fractions keep ties exact."""
    spelt = {answer: all_comparable(answer, codebook) for answer in counts}
    sums = {answer: Fraction(4 * count) for answer, count in counts.items()}
    for first, second in combinations(counts, 2):
        rows = tally(spelt[first], spelt[second], codebook).astype(int).tolist()
        f1 = sum(Fraction(2 * right, one + other) if one + other else 1 for right, one, other in rows)
        sums[first] += f1 * counts[second]
        sums[second] += f1 * counts[first]
    return sums


def _place(triple: Triple, answers: Sequence[_Answer]) -> float:
    """How far into an answer the samples put it. Spans are matched in order, so a vote keeps theirs."""
    places = [(answer.index(triple) + 0.5) / len(answer) for answer in answers if triple in answer]
    return sum(places) / len(places)
