import random
from fractions import Fraction

import pytest

from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import parse_output
from pvminer_fast.inference.votes import vote
from tests.annotations.support import answer
from tests.support.plain_reward import BOOK, counts

LABELS = [("SDOH", "EconomicStability"), ("SDOH", "None"), ("PartnershipPatient", "signoff")]
TRIPLES = [(*label, span) for span in ("s", "t u") for label in LABELS]


def draws():
    generator = random.Random(0)
    for _ in range(300):
        drawn = [generator.choices(TRIPLES, k=generator.randrange(6)) for _ in range(generator.randint(1, 8))]
        yield drawn, tuple(Reply(answer(*own), False) for own in drawn)


def share(triple, drawn):
    return sum(triple in own for own in drawn) / len(drawn)


def f1_sum(first, second):
    return sum(Fraction(2 * right, a + b) if a + b else 1 for right, a, b in counts(first, second).tolist())


def test_the_first_answer_with_the_best_mean_f1_wins_and_shares_are_confidences():
    for drawn, samples in draws():
        scores = [sum(f1_sum(own, other) for other in drawn[:at] + drawn[at + 1 :]) for at, own in enumerate(drawn)]
        best = scores.index(max(scores))
        shares = {triple: share(triple, drawn) for triple in drawn[best]}
        assert vote(samples, BOOK) == Reply(samples[best].output, False, shares, samples)


@pytest.mark.parametrize("least", [0.25, 0.375, 1.0])
def test_a_share_keeps_each_triple_that_enough_samples_hold(least):
    for drawn, samples in draws():
        voted = vote(samples, BOOK, least)
        assert voted.confidences == {one: share(one, drawn) for one in TRIPLES if share(one, drawn) >= least}
        assert (parse_output(voted.output), voted.samples) == ((tuple(voted.confidences), True), samples)


def test_the_kept_triples_stand_in_the_samples_order():
    a, b, c = TRIPLES[:3]
    samples = [Reply(answer(*own), False) for own in ([a, c], [a, b, c], [b, c])]
    assert vote(samples, BOOK, 0.5).output == answer(a, b, c)


def test_a_cut_off_sample_votes_but_wins_only_among_its_like():
    cut, whole = Reply(answer(TRIPLES[0]), True), Reply(answer(*TRIPLES[:2]), False)
    assert vote([cut, cut, cut, whole], BOOK)[:3] == (whole.output, False, {TRIPLES[0]: 1, TRIPLES[1]: 0.25})
    assert vote([cut, cut], BOOK)[:2] == (cut.output, True)
    assert [vote([cut, other, whole], BOOK, 0.5).cut_off for other in (cut, whole)] == [True, False]
