"""What every side is given: prompts as token ids, and the answers whose lengths its replies must have."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

import numpy as np

from pvminer_fast.batching.roles import Role
from pvminer_fast.batching.tokens import Answer, TokenizedExample
from pvminer_fast.costs.work import Work
from pvminer_fast.planning.workloads import Workload, make_examples

_KNOWN_ANSWERS = 32


@dataclass(frozen=True)
class Task:
    instruction: list[int]
    messages: list[list[int]]
    answers: list[list[int]]
    known: list[Answer]  # of other messages, for drafts to learn the scaffolding and the labels from
    scripted: bool = True  # whether our side is made to choose `answers`; a peer always writes its own tokens

    @property
    def lengths(self) -> list[int]:
        return [len(answer) for answer in self.answers]

    @property
    def longest(self) -> int:
        """Of a message with its answer."""
        return max(len(message) + length for message, length in zip(self.messages, self.lengths, strict=True))

    @property
    def tokens(self) -> int:
        """Of the messages and their answers."""
        return sum(map(len, self.messages)) + sum(self.lengths)

    @property
    def work(self) -> Work:
        """The instruction is read once, and no token is fed in vain."""
        shared = len(self.instruction)
        total = Work(shared, shared * (shared + 1) // 2)
        for message, length in zip(self.messages, self.lengths, strict=True):
            fed = len(message) + length - 1
            total += Work(fed, fed * shared + fed * (fed + 1) // 2, length)
        return total

    def first(self, count: int) -> Self:
        return replace(self, messages=self.messages[:count], answers=self.answers[:count])

    def shortened(self, factor: int) -> Self:
        """With the same instruction, and messages and answers cut alike, so that reading and writing keep their mix."""
        messages, answers = ([ids[: -(-len(ids) // factor)] for ids in own] for own in (self.messages, self.answers))
        return replace(self, messages=messages, answers=answers)

    def starting_with(self, token: int) -> Self:
        """Another first token makes useless whatever a side has kept of the instruction from an earlier run."""
        return replace(self, instruction=[token, *self.instruction[1:]]) if self.instruction else self


def with_copied_spans(examples: list[TokenizedExample]) -> list[Answer]:
    """Each gold answer, with Spans that are runs of its message. One longer than the message repeats it."""
    random, answers = np.random.default_rng(0), []
    for example in examples:
        ids, roles = example.answers[0].ids.copy(), example.answers[0].roles
        for role, run in groupby(range(len(ids)), key=roles.__getitem__):
            if role == Role.SPAN:
                places = list(run)
                start = random.integers(max(0, len(example.rest) - len(places)) + 1)
                ids[places] = np.resize(example.rest[start:], len(places))
        answers.append(Answer(ids, roles))
    return answers


def make_task(workload: Workload, vocabulary: int, count: int) -> Task:
    examples = make_examples(workload, vocabulary, _KNOWN_ANSWERS + count)
    answers = with_copied_spans(examples)
    return Task(
        instruction=examples[0].instruction.tolist(),
        messages=[example.rest.tolist() for example in examples[_KNOWN_ANSWERS:]],
        answers=[answer.ids.tolist() for answer in answers[_KNOWN_ANSWERS:]],
        known=answers[:_KNOWN_ANSWERS],
    )
