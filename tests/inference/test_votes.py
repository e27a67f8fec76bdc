import random
from fractions import Fraction

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.inference.votes import vote
from tests.annotations.support import answer

TRIPLES = [("A", "b", span) for span in "stuvw"]


def f1(first, second):
    if not (hits := len(first & second)):
        return Fraction(first == second)
    precision, recall = Fraction(hits, len(first)), Fraction(hits, len(second))
    return 2 * precision * recall / (precision + recall)


def test_the_first_answer_with_the_best_mean_f1_wins_and_shares_are_confidences():
    generator = random.Random(0)
    for _ in range(1000):
        drawn = [generator.choices(TRIPLES, k=generator.randrange(6)) for _ in range(generator.randint(1, 8))]
        samples, sets = [Reply(answer(*own), False) for own in drawn], list(map(set, drawn))
        scores = [sum(f1(own, other) for other in sets[:at] + sets[at + 1 :]) for at, own in enumerate(sets)]
        best = scores.index(max(scores))
        shares = {triple: sum(triple in own for own in sets) / len(sets) for triple in sets[best]}
        assert vote(samples) == Reply(samples[best].output, False, shares, tuple(samples))


def test_a_cut_off_sample_votes_but_wins_only_among_its_like():
    cut, whole = Reply(answer(TRIPLES[0]), True), Reply(answer(*TRIPLES[:2]), False)
    assert vote([cut, cut, cut, whole])[:3] == (whole.output, False, {TRIPLES[0]: 1, TRIPLES[1]: 0.25})
    assert vote([cut, cut])[:2] == (cut.output, True)
