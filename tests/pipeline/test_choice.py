"""The choice among models, simulated from predictions whose true quality is known."""

import numpy as np
import pytest

from pvminer_fast.annotations import metrics
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, serialise
from pvminer_fast.pipeline.choice import best, winner
from pvminer_fast.pipeline.comparison import Trial

BOOK, RUNS = Codebook.load("pv-miner"), 60
GOLD = (Triple("SDOH", "EconomicStability", "rent"), Triple("PartnershipPatient", "salutation", "Hello"))
WRONG = Triple("CareCoordinationPatient", "None", "other")


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(metrics, "RESAMPLES", 100)


def trials(random, count, gains, group=1):
    """Each model gets a triple right with a chance of 0.6 plus its gain. A group's messages fare alike."""
    messages = [Message(str(at), "Hello rent", GOLD, group=f"g{at // group}") for at in range(count)]
    shared, found = random.random((count // group, 2)), []
    for gain in gains:
        luck = np.where(random.random(shared.shape) < 0.5, shared, random.random(shared.shape)).repeat(group, 0)
        answers = ([one if own < 0.6 + gain else WRONG for one, own in zip(GOLD, row, strict=True)] for row in luck)
        found.append(Trial.of(messages, [Reply(serialise(answer), False) for answer in answers], BOOK))
    return found


@pytest.mark.parametrize(("count", "group"), [(4, 1), (10, 1), (12, 1), (40, 5)])
def test_where_no_model_is_better_a_later_one_is_seldom_chosen(count, group):
    random = np.random.default_rng(count)
    runs = [trials(random, count, [0] * 4, group) for _ in range(RUNS)]
    assert sum(winner(run) > 0 for run in runs) <= RUNS / 10
    assert sum(best(run) > 0 for run in runs) > RUNS / 2


def test_a_real_gain_is_found():
    random = np.random.default_rng(0)
    assert [winner(trials(random, 110, [0, 0, 0.2, 0])) for _ in range(10)] == [2] * 10
