"""Seeded stand-ins for real data, shared by the planner and the benchmarks."""

from dataclasses import dataclass

import numpy as np

from pvminer_fast.batching.roles import Role
from pvminer_fast.batching.tokens import Answer, TokenizedExample

_FIRST_ID = 2  # 0 ends an answer and 1 pads
_CODES, _SUB_CODES = 8, 26


@dataclass(frozen=True)
class Workload:
    """Lengths are means, in tokens. With `triples`, rejected answers are edits of the gold one; else unrelated."""

    instruction: int
    message: int
    examples: int  # in one rank's step
    triples: bool = True
    answer: int = 0
    negatives: int = 3  # of an example with `triples`
    variation: float = 0.4  # the standard deviation of a length's logarithm

    @property
    def pairs_per_example(self) -> int:
        return self.negatives if self.triples else 1

    @property
    def pairs(self) -> int:
        return self.examples * self.pairs_per_example

    @property
    def objective(self) -> str:
        return "pvminer" if self.triples else "dpo"


WORKLOADS = {
    "pv-miner": Workload(instruction=3300, message=50, examples=8),
    "pv-miner-3": Workload(instruction=3300, message=50, examples=1),
    "pv-miner-96": Workload(instruction=3300, message=50, examples=32),
    "short": Workload(instruction=0, message=50, examples=32),
    "chat": Workload(instruction=0, message=200, examples=16, triples=False, answer=300),
}

_Run = tuple[np.ndarray, int]  # ids that share a role
_Triple = tuple[int, int, np.ndarray]


def _answer(runs: list[_Run]) -> Answer:
    runs = [*runs, (np.zeros(1, np.int32), 0)]
    roles = np.repeat([role for _, role in runs], [len(ids) for ids, _ in runs])
    return Answer(np.concatenate([ids for ids, _ in runs]), roles.astype(np.uint8))


class _Writer:
    """Draws one workload's tokens. A triple is 14 tokens of scaffolding, 3 of Code, 5 of Sub-code and 12 of Span."""

    def __init__(self, workload: Workload, vocabulary: int, seed: int) -> None:
        self.workload, self.vocabulary = workload, vocabulary
        self.random = np.random.default_rng(seed)
        self.instruction = self._ids(workload.instruction)
        self.codes = [self._ids(3) for _ in range(_CODES)]
        self.sub_codes = [self._ids(5) for _ in range(_SUB_CODES)]
        self.scaffolding = [self._ids(length) for length in (3, 6, 4, 1)]

    def _ids(self, count: int) -> np.ndarray:
        return self.random.integers(_FIRST_ID, self.vocabulary, count, dtype=np.int32)

    def _text(self, mean: int) -> np.ndarray:
        sigma = self.workload.variation
        return self._ids(max(1, round(mean * self.random.lognormal(-(sigma**2) / 2, sigma))))

    def _triple(self) -> _Triple:
        return int(self.random.integers(_CODES)), int(self.random.integers(_SUB_CODES)), self._text(12)

    def _serialise(self, triples: list[_Triple]) -> Answer:
        before_code, before_sub_code, before_span, after = ((ids, 0) for ids in self.scaffolding)
        runs = [before_code]
        for code, sub_code, span in triples:
            runs += [before_code, (self.codes[code], Role.CODE), before_sub_code]
            runs += [(self.sub_codes[sub_code], Role.SUB_CODE), before_span, (span, Role.SPAN), after]
        return _answer(runs)

    def example(self, index: int) -> TokenizedExample:
        message = self._text(self.workload.message)
        if not self.workload.triples:
            answers = [_answer([(self._text(self.workload.answer - 1), 0)]) for _ in range(2)]
            return TokenizedExample(str(index), self.instruction, message, tuple(answers), frozenset())
        gold = [self._triple() for _ in range(2 + self.random.poisson(2))]
        changed, dropped, added = self.random.integers([len(gold), len(gold), len(gold) + 1])
        code, sub_code, span = gold[changed]
        confusion = [*gold[:changed], (code, (sub_code + 1) % _SUB_CODES, span), *gold[changed + 1 :]]
        missing = gold[:dropped] + gold[dropped + 1 :]
        extra = [*gold[:added], self._triple(), *gold[added:]]
        answers = [
            self._serialise(triples) for triples in (gold, confusion, missing, extra)[: 1 + self.workload.negatives]
        ]
        codes = frozenset(str(code) for code, _, _ in gold)
        return TokenizedExample(str(index), self.instruction, message, tuple(answers), codes)


def make_examples(workload: Workload, vocabulary: int, count: int, seed: int = 0) -> list[TokenizedExample]:
    """The first `count` examples of an endless seeded stream."""
    writer = _Writer(workload, vocabulary, seed)
    return [writer.example(index) for index in range(count)]
