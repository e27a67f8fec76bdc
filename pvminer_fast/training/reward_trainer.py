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
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import Answer, TokenizedExample
from pvminer_fast.objectives.reward import CLIP, advantages, rewards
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
        scores = self._rewards(tallies, cut_off, totals)
        weights = advantages(scores)
        answers = [one.answers for one in drawn]
        if objective.gold_weight:
            best = self._rewards(tallies[:, :1, :, 2:].repeat(3, -1), np.zeros((1, 1)), totals)
            extra = objective.gold_weight * np.clip(best - scores.mean(1, keepdims=True), 0, CLIP)
            weights = np.concatenate([weights, np.where(extra > 1e-9, extra, 0)], 1)
            answers = [
                [*own, tuple(one.answers[0].ids.tolist())] for own, one in zip(answers, step.examples, strict=True)
            ]
        taught = [one for one in map(_with_samples, step.examples, answers, weights) if one.answers]
        batches = [build_micro_batch(group, objective) for group in (self._own_groups(taught) if taught else [[]])]
        sums = self._backward(batches, cut_off.size)
        separate = (
            example.prompt_length + len(ids)
            for example, one in zip(step.examples, drawn, strict=True)
            for ids in one.answers
        )
        return {
            "loss": sums["loss"] / cut_off.size,
            "micro_batches": len(batches),
            "tokens/pairwise": sum(separate),
            "tokens/computed": int(sums["computed"]),
            **self._figures(drawn),
            "samples/distinct": fmean(len(set(one.answers)) for one in drawn),
            "samples/messages_trained": len(taught),
            "sampling_seconds": seconds,
        }

    def _rewards(self, tallies: Tallies, cut_off: np.ndarray, totals: Tallies) -> np.ndarray:
        scores = rewards(tallies[..., :4, :], cut_off, totals[:4], self._judge.left_out)
        per_label = (2 * tallies[..., 4:, 0] - f1(totals[4:]) * tallies[..., 4:, 1]) @ self._judge.label_weights
        return scores + self.config.objective.macro_weight * per_label

    def _figures(self, drawn: list[Drawn]) -> dict[str, float]:
        scores = zip(METRICS, f1(sum(one.tallies.sum(0) for one in drawn)).tolist(), strict=False)
        found = {f"samples/f1/{name}": value for name, value in scores if name not in self._judge.left_out}
        cut_off = fmean(flag for one in drawn for flag in one.cut_off)
        return {"samples/f1": fmean(found.values()), **found, "samples/cut_off": cut_off}

    def validate(self) -> dict[str, float]:
        """The F1 of one sample of each validation message, always with the same random numbers."""
        return {"step": self.done, **self._figures(self.draw(self.validation, 1, self.config.seed))}


def _with_samples(example: TokenizedExample, answers: list[tuple[int, ...]], own: np.ndarray) -> TokenizedExample:
    """Equal samples become one answer with the sum of their advantages, and one without any is left out."""
    sums: dict[tuple[int, ...], float] = defaultdict(float)
    for ids, advantage in zip(answers, own.tolist(), strict=True):
        sums[ids] += advantage
    kept = {ids: value for ids, value in sums.items() if value}
    samples = tuple(Answer(np.array(ids, np.int32), np.zeros(len(ids), np.uint8)) for ids in kept)
    return replace(example, answers=samples, advantages=tuple(kept.values()))
