from collections import Counter

import numpy as np
import pytest

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import distribute, step_examples, token_saving
from pvminer_fast.batching.tokens import NO_TOKENS, Answer, TokenizedExample
from pvminer_fast.config import ObjectiveConfig, load_config
from pvminer_fast.planning.workloads import WORKLOADS, make_examples


def tokens(group):
    return len(build_micro_batch(group, ObjectiveConfig(name="dpo")).edges.tree.tokens)


def test_eight_messages_under_a_long_instruction_save_twenty_fold():
    examples, config = (
        make_examples(WORKLOADS["pv-miner"], 1000, 80),
        load_config("demo", ["training.examples_per_step=8"]),
    )
    assert token_saving(examples, config).ratio >= 20
    assert token_saving(examples, config, ranks=8).ratio < 6


@pytest.mark.parametrize("workload", ["pv-miner", "chat"])
@pytest.mark.parametrize(("ranks", "budget"), [(1, 1), (1, 5000), (3, 4500), (2, 10**6), (20, 5000)])
def test_every_example_runs_once_within_the_budget(workload, ranks, budget):
    examples = make_examples(WORKLOADS[workload], 1000, 17)
    rounds = distribute(examples, ranks, budget)
    groups = [group for groups in rounds for group in groups]
    assert {len(groups) for groups in rounds} == {ranks}
    assert Counter(example for group in groups for example in group) == Counter(examples)
    assert all(len(group) <= 1 or tokens(group) <= budget for group in groups)


def test_ranks_get_one_even_micro_batch_where_it_fits():
    [groups] = distribute(make_examples(WORKLOADS["chat"], 1000, 64), 4, 10**6)
    loads = [tokens(group) for group in groups]
    assert max(loads) < 1.03 * min(loads)


def test_each_epoch_is_a_new_seeded_order_with_a_short_last_step():
    def order(*overrides):
        return list(step_examples(range(10), load_config("demo", ["training.max_steps=null", *overrides])))

    steps = order("training.examples_per_step=4")
    assert [len(step) for step in steps] == [4, 4, 2] * 3
    assert sorted(steps[3] + steps[4] + steps[5]) == list(range(10))
    assert steps[:3] != steps[3:6]
    assert steps == order("training.examples_per_step=4") != order("training.examples_per_step=4", "seed=1")


def test_a_rejected_answer_is_computed_only_up_to_its_last_weighted_token():
    roles = np.array([0, 1, 0, 0], np.uint8)
    answers = Answer(np.array([1, 2, 3, 4]), roles), Answer(np.array([1, 5, 6, 7]), roles)
    batch = build_micro_batch([TokenizedExample("1", NO_TOKENS, np.array([9]), answers)], ObjectiveConfig())
    assert batch.edges.tree.tokens.tolist() == [9, 1, 2, 3]
    assert batch.edges.targets[batch.edges.rows].tolist() == [1, 2, 3, 4, 5]
