import numpy as np

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import step_examples
from pvminer_fast.batching.tokens import NO_TOKENS, Answer, TokenizedExample
from pvminer_fast.config import ObjectiveConfig, load_config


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
