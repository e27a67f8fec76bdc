"""Training on the model's own samples: a step draws answers, scores them against the gold, and learns from that."""

import time
from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pvminer_fast.annotations.scores import METRICS
from pvminer_fast.annotations.tallies import Tallies, f1
from pvminer_fast.batching.judge import Judge
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import Answer, TokenizedExample
from pvminer_fast.objectives.reward import advantages, rewards
from pvminer_fast.training import ranks
from pvminer_fast.training.sampling import Sampler
from pvminer_fast.training.trainer import Step, Trainer


class Drawn(NamedTuple):
    """The samples of one message."""

    answers: list[tuple[int, ...]]  # the ids that were drawn, with the token that ended them
    cut_off: list[bool]
    tallies: Tallies  # [samples, metrics, 3]


class RewardTrainer(Trainer):
    def __init__(
        self,
        sampler: Sampler,
        judge: Judge,
        model: Any,
        examples: Examples,
        validation: Examples = (),
        adapter: Tensor | None = None,
    ) -> None:
        super().__init__(sampler.setup, model, examples, validation, adapter)
        self._sampler, self._judge = sampler, judge

    def prepare(self, examples: Examples) -> Step:
        return Step(examples, [])  # its answers depend on the step before it

    def draw(self, examples: Examples, samples: int, seed: int) -> list[Drawn]:
        """Each rank draws and scores a share, and gets the others'."""
        own, found = examples[ranks.rank() :: ranks.count()], []
        for example, rows in zip(own, self._sampler(self, own, samples, seed), strict=True):
            answers = [(*row.answer, *([] if row.stop is None else [row.stop])) for row in rows]
            tallies = self._judge.tallies(example, [row.answer for row in rows])
            found.append(Drawn(answers, [not row.stopped for row in rows], tallies))
        return ranks.interleaved(found)

    def _accumulate(self, step: Step) -> dict[str, float]:
        objective, started = self.config.objective, time.perf_counter()
        drawn = self.draw(step.examples, objective.samples, self.config.seed << 32 | self.done)
        seconds = time.perf_counter() - started
        tallies, cut_off = np.stack([one.tallies for one in drawn]), np.array([one.cut_off for one in drawn])
        totals = tallies.sum((0, 1)) + self.state.get("totals", 0)
        self.state = {"totals": totals.tolist()}
        weights = advantages(rewards(tallies, cut_off, totals, self._judge.left_out))
        taught = [one for one in map(_with_samples, step.examples, drawn, weights) if one.answers]
        sums, layout = self._backward(self._build(taught), cut_off.size)  # with nothing to learn, a gradient of 0
        prompts = objective.samples * sum(example.prompt_length for example in step.examples)
        return {
            "loss": sums["loss"] / cut_off.size,
            "tokens/pairwise": prompts + sum(len(ids) for one in drawn for ids in one.answers),
            **layout,
            **self._figures(drawn),
            "samples/distinct": fmean(len(set(one.answers)) for one in drawn),
            "samples/messages_trained": len(taught),
            "sampling_seconds": seconds,
        }

    def _figures(self, drawn: list[Drawn]) -> dict[str, float]:
        scores = zip(METRICS, f1(np.sum([one.tallies for one in drawn], (0, 1))).tolist(), strict=True)
        found = {f"samples/f1/{name}": value for name, value in scores if name not in self._judge.left_out}
        cut_off = fmean(flag for one in drawn for flag in one.cut_off)
        return {"samples/f1": fmean(found.values()), **found, "samples/cut_off": cut_off}

    def validate(self) -> dict[str, float]:
        """The F1 of one sample of each validation message, always with the same random numbers."""
        return {"step": self.done, **self._figures(self.draw(self.validation, 1, self.config.seed))}


def _with_samples(example: TokenizedExample, drawn: Drawn, own: np.ndarray) -> TokenizedExample:
    """Equal samples become one answer with the sum of their advantages, and one without any is left out."""
    sums: dict[tuple[int, ...], float] = defaultdict(float)
    for ids, advantage in zip(drawn.answers, own.tolist(), strict=True):
        sums[ids] += advantage
    kept = {ids: value for ids, value in sums.items() if value}
    samples = tuple(Answer(np.array(ids, np.int32), np.zeros(len(ids), np.uint8)) for ids in kept)
    return replace(example, answers=samples, advantages=tuple(kept.values()))
