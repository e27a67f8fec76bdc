"""Training steps, the reference pass and validation. Every rank makes the same calls with the same examples."""

import math
import resource
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pvminer_fast.batching.edges import Edges, Side, build_edges
from pvminer_fast.batching.micro_batch import MicroBatch, ReferenceLogprobs, build_micro_batch
from pvminer_fast.batching.parity import check_parity
from pvminer_fast.batching.sharing import Part
from pvminer_fast.batching.steps import (
    Examples,
    pairwise_tokens,
    step_count,
    step_examples,
    steps_per_epoch,
)
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.errors import UserError
from pvminer_fast.objectives.class_weights import class_weights
from pvminer_fast.objectives.loss import SideConstants, averages, loss_divisor, loss_sums
from pvminer_fast.training import ranks
from pvminer_fast.training.engine import Engine
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.reference import ReferenceCache, example_key
from pvminer_fast.training.scorer import Scorer
from pvminer_kernels import AnswerScores, score_answers, token_logprobs
from pvminer_kernels.backend import send

# A rank's share of what the reference pass and validation distribute at once. A signal is heard between passes.
PASS_EXAMPLES = {"cuda": 128, "cpu": 16}


class Step(NamedTuple):
    examples: Examples  # of all ranks
    micro_batches: list[MicroBatch]  # of this rank, after the held pass if there is one

    @property
    def held(self) -> bool:
        return self.micro_batches[0].edges.holds


def learning_rate(done: int, total: int, peak: float, warmup_ratio: float) -> float:
    """For the step after `done` steps: a linear rise that wastes no step at 0, then a linear fall."""
    warmup = math.ceil(warmup_ratio * total)
    return peak * ((done + 1) / (warmup + 1) if done < warmup else (total - done) / (total - warmup))


class Trainer:
    """Takes over `model`, a transformers causal LM from `training.model`. `adapter` is a flat starting adapter."""

    def __init__(
        self, setup: Setup, model: Any, examples: Examples, validation: Examples = (), adapter: Tensor | None = None
    ) -> None:
        self.setup, self.config, self.examples, self.validation = setup, setup.config, examples, validation
        self.model = model
        self._head_options: dict[str, Any] = {"backend": setup.kernels.head, "cap": setup.memory_model.shape.logit_cap}
        self.engine = Engine(Scorer(model, setup), setup)
        check_parity(model, self._edge_logprobs, ranks.on_any)  # while the adapter is still 0
        if setup.adapter:
            self.engine.assign("adapter", setup.adapter.initial(self.config.seed) if adapter is None else adapter)
        self.done, self.total = 0, step_count(len(examples), self.config.training)
        self.state: dict[str, Any] = {}  # what an objective carries from step to step; checkpoints keep it
        self.reference: dict[TokenizedExample, Sequence[np.ndarray]] = {}
        self._class_weights: dict[TokenizedExample, float] = {}
        for split in filter(None, (validation, examples)):
            weights = class_weights([example.codes for example in split], self.config.objective)
            self._class_weights.update(zip(split, weights, strict=True))

    def _own_groups(self, examples: Examples) -> list[tuple[Examples, Part | None]]:
        """With no examples at all, one filler."""
        return self.setup.arranger(examples).of_rank(ranks.rank()) if examples else [([], None)]

    def _passes(self, examples: Examples) -> list[Examples]:
        size = PASS_EXAMPLES[self.setup.device.type] * ranks.count()
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _edge_logprobs(self, edges: Edges) -> Tensor:
        return self.engine.deepspeed(edges, partial(token_logprobs, **self._head_options))

    @torch.no_grad()
    def logprobs(self, examples: Examples) -> dict[str, np.ndarray]:
        """By each example's key, the log-prob of every token of its answers under the model as it stands."""
        found: dict[str, np.ndarray] = {}
        for group, part in self._own_groups(examples):
            sides = [Side(each.prompt, ids, np.arange(len(ids))) for each in group for ids, _ in each.answers]
            edges = build_edges(sides, part)
            values = self._edge_logprobs(edges).cpu().numpy()[edges.rows]
            ends = edges.offsets[np.cumsum([len(example.answers) for example in group], dtype=int)]
            found.update(zip(map(example_key, group), np.split(values, ends), strict=False))
        return {key: values for own in ranks.from_all(found) for key, values in own.items()}

    def score_reference(
        self, cache: ReferenceCache | None = None, progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Take the model as it stands for the reference. `progress` hears how many examples of how many are scored."""
        if not self.config.objective.uses_reference:
            return
        epoch = islice(
            step_examples(self.examples, self.config), steps_per_epoch(len(self.examples), self.config.training)
        )
        trained = [example for step in epoch for example in step]
        keys = {example: example_key(example) for example in (*trained, *self.validation)}
        known = ranks.on_first(lambda: cache.read(list(keys.values()))) if cache else {}
        missing = list({key: example for example, key in keys.items() if key not in known}.values())
        scored = 0
        if progress and missing:
            progress(scored, len(missing))
        for examples in self._passes(missing):
            found = self.logprobs(examples)
            known |= found
            if cache and ranks.rank() == 0:
                cache.write(found)
            if progress:
                progress(scored := scored + len(examples), len(missing))
        for example, key in keys.items():
            ends = np.cumsum([len(answer.ids) for answer in example.answers])
            self.reference[example] = np.split(known[key], ends[:-1])

    def prepare(self, examples: Examples) -> Step:
        if self.config.objective.uses_reference and not self.reference:
            raise RuntimeError("call score_reference() before the first step")
        return self._build(examples, self.reference, self._class_weights)

    def _build(
        self,
        examples: Examples,
        reference: ReferenceLogprobs | None = None,
        weights: Mapping[TokenizedExample, float] | None = None,
    ) -> Step:
        settings, groups = (self.config.objective, reference, weights), self._own_groups(examples)
        return Step(examples, [build_micro_batch(group, *settings, part) for group, part in groups])

    def steps(self) -> Iterator[Step]:
        """The steps that are left. Each is built while the one before it runs."""
        remaining = islice(step_examples(self.examples, self.config), self.done, None)
        with ThreadPoolExecutor(1) as builder:
            pending = (builder.submit(self.prepare, examples) for examples in remaining)
            current = next(pending, None)
            while current:
                step, current = current.result(), next(pending, None)
                yield step

    def _loss_sums(self, batch: MicroBatch) -> dict[str, Tensor]:
        device, objective, edges = self.setup.device, self.config.objective, batch.edges
        rows, offsets = send(edges.rows, device), send(edges.offsets, device)
        role_weights, gate_weights = send(np.stack([batch.role_weights, batch.gate_weights]), device)
        sides = SideConstants.of(batch, device)

        def head(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
            weights = role_weights, gate_weights, objective.threshold
            return torch.stack(score_answers(hidden, weight, targets, rows, offsets, *weights, **self._head_options))

        return loss_sums(AnswerScores(*self.engine.deepspeed(edges, head)), sides, objective)

    def _add_up(self, parts: Sequence[Mapping[str, Tensor]], tokens: int = 0) -> dict[str, float]:
        """Over micro-batches and ranks, with one wait for the device."""
        table = torch.stack([torch.stack(list(part.values())) for part in parts]).detach()
        totals = torch.cat([table.double().sum(0), table.new_full([1], tokens, dtype=torch.float64)])
        if ranks.count() > 1:
            dist.all_reduce(totals)
        return dict(zip([*parts[0], "computed"], totals.tolist(), strict=True))

    def _backward(self, step: Step, divisor: int) -> tuple[dict[str, float], dict[str, float]]:
        """The step's `loss_sums`, and the figures that say how it ran."""
        parts = []
        with ExitStack() as held:
            for batch in step.micro_batches:
                parts.append(self._loss_sums(batch))
                if step.held and len(parts) == 1:
                    held.enter_context(self.engine.backward_afterwards(parts[0]["loss"] / divisor))
                else:
                    self.engine.backward(parts[-1]["loss"] / divisor)
        sums = self._add_up(parts, sum(len(batch.edges.nodes) for batch in step.micro_batches))
        return sums, {"micro_batches": len(parts) - step.held, "tokens/computed": int(sums["computed"])}

    def _accumulate(self, step: Step) -> dict[str, float]:
        """Leave the step's gradient with the engine, and return its figures."""
        divisor = loss_divisor(step.examples, self.config.objective)
        sums, layout = self._backward(step, divisor)
        return {
            "pairs": sum(len(example.answers) - 1 for example in step.examples),
            "tokens/pairwise": pairwise_tokens(step.examples),
            **averages(sums, divisor),
            **layout,
        }

    def _update(self, loss: float) -> dict[str, float]:
        """A loss or gradient that is not finite stops every rank with its weights intact."""
        training = self.config.training
        rate = learning_rate(self.done, self.total, training.learning_rate, training.warmup_ratio)
        if not math.isfinite(loss) or not math.isfinite(norm := self.engine.update(rate)):
            raise UserError(
                f"The loss or gradient of step {self.done + 1} is not finite, so training stopped before the update. "
                "Check the model's weights, or lower `training.learning_rate`."
            )
        self.done += 1
        return {"step": self.done, "loss": loss, "grad_norm": norm, "learning_rate": rate}

    def step(self, step: Step) -> dict[str, float]:
        """Train on one step, and return its line of `metrics.jsonl`."""
        started = time.perf_counter()
        figures = self._accumulate(step)
        return {
            **self._update(figures["loss"]),
            "examples": len(step.examples),
            **figures,
            "peak_memory_gib": _peak_memory(self.setup.device) / 2**30,
            "step_seconds": time.perf_counter() - started,
        }

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The loss and its companions on the validation examples, teacher-forced."""
        batches = (batch for part in self._passes(self.validation) for batch in self.prepare(part).micro_batches)
        sums = self._add_up([self._loss_sums(batch) for batch in batches])
        return {"step": self.done, **averages(sums, loss_divisor(self.validation, self.config.objective))}


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
