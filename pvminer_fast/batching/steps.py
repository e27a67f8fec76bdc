"""Which examples make up each step, and how a step is spread over ranks and micro-batches."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from pvminer_fast.batching.micro_batch import build_micro_batch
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


def _shared_prompt_tokens(examples: Examples) -> np.ndarray:
    """[examples, examples]: the length of the common start of two prompts."""
    order, with_previous = sort_sequences([example.prompt for example in examples])
    shared = np.zeros((len(examples), len(examples)), np.int64)
    for place, index in enumerate(order):
        shared[index, order[place + 1 :]] = np.minimum.accumulate(with_previous[place + 1 :])
    return shared + shared.T


def distribute(examples: Examples, ranks: int, budget: int) -> list[list[Examples]]:
    """[micro-batch][rank]: as few micro-batches as keep to the token budget, and as even as can be.

    A larger example runs alone. Every rank has as many micro-batches as the others; some may be empty.
    """
    sizes, shared = np.array([tree_size(example) for example in examples]), _shared_prompt_tokens(examples)
    largest_first = np.argsort(-sizes, kind="stable")
    least_work = np.minimum(sizes - shared.max(1), budget).sum()
    for rounds in count(max(1, -(-int(least_work) // (budget * ranks)))):
        loads = np.zeros(rounds * ranks, np.int64)
        already_there = np.zeros((len(loads), len(examples)), np.int64)
        members: list[list[TokenizedExample]] = [[] for _ in loads]
        for index in largest_first:
            grown = loads + sizes[index] - already_there[:, index]
            best = grown.argmin()
            if members[best] and grown[best] > budget:
                break
            members[best].append(examples[int(index)])
            loads[best], already_there[best] = grown[best], np.maximum(already_there[best], shared[index])
        else:
            by_load: list[Examples] = [members[index] for index in np.argsort(-loads, kind="stable")]
            return [by_load[at : at + ranks] for at in range(0, len(by_load), ranks) if by_load[at]]
    raise AssertionError("unreachable: with a micro-batch for each example, all fit")


class TokenSaving(NamedTuple):
    """Mean tokens a step, over all ranks."""

    pairwise: float
    computed: float

    @property
    def ratio(self) -> float:
        return self.pairwise / self.computed


def token_saving(examples: Examples, config: Config, ranks: int = 1, budget: int | None = None) -> TokenSaving:
    """Over the first 20 steps. Without a budget here or in the config, a rank has one micro-batch a step."""
    configured = config.training.tokens_per_micro_batch
    budget = budget or (2**40 if configured == "auto" else configured)
    steps = list(islice(step_examples(examples, config), 20))
    groups = [group for step in steps for groups in distribute(step, ranks, budget) for group in groups]
    computed = sum(len(build_micro_batch(group, config.objective).edges.tree.tokens) for group in groups)
    return TokenSaving(sum(map(pairwise_tokens, steps)) / len(steps), computed / len(steps))
