"""Which examples make up each step, and how many tokens they have."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np

from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.batching.tree import sort_sequences
from pvminer_fast.config import Config, TrainingConfig

Examples = Sequence[TokenizedExample]


def steps_per_epoch(examples: int, training: TrainingConfig) -> int:
    return -(-examples // training.examples_per_step)


def step_count(examples: int, training: TrainingConfig) -> int:
    return training.max_steps or training.epochs * steps_per_epoch(examples, training)


def step_examples(examples: Examples, config: Config) -> Iterator[Examples]:
    """The examples of each step. They depend on the seed alone, not on ranks or micro-batches."""
    size = config.training.examples_per_step
    epochs = (np.random.default_rng([config.seed, epoch]).permutation(len(examples)).tolist() for epoch in count())
    steps = ([examples[i] for i in order[at : at + size]] for order in epochs for at in range(0, len(order), size))
    return islice(steps, step_count(len(examples), config.training))


def tree_size(example: TokenizedExample) -> int:
    """At most this many tokens go through the model for the example alone."""
    answers = [answer.ids[:-1] for answer in example.answers]
    return example.prompt_length + sum(map(len, answers)) - sum(sort_sequences(answers)[1])


def pairwise_tokens(examples: Examples) -> int:
    """What a trainer that runs both sequences of every pair computes; without pairs, one sequence an answer."""
    total = 0
    for example in examples:
        chosen, *rejected = (example.prompt_length + len(answer.ids) for answer in example.answers)
        total += chosen * (1 if example.advantages else max(1, len(rejected))) + sum(rejected)
    return total
