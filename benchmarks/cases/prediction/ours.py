"""Our decoder. Random weights write no real answers, so its rows follow a script, while every pass is computed."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.cases import models
from benchmarks.cases.prediction.method import Decode, Outcome, Runs, Side, measure, timed
from benchmarks.cases.prediction.tasks import Task
from benchmarks.cases.setups import MODELS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.config import PredictConfig
from pvminer_fast.inference import passes
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.inference.drafts import Drafter
from pvminer_fast.inference.rows import Request, Row
from pvminer_fast.inference.sizing import SIZES
from pvminer_fast.models.merging import MergedModel
from pvminer_fast.models.source import ModelSource
from pvminer_kernels.paged import PagedLayout
from pvminer_kernels.tiles import Tiles

_GROUP, _TILES = 6, Tiles(64, 64, 4, 3)  # of attention at 1.5B on an H100, for the tables that the host builds


@dataclass(eq=False)
class ScriptedRow(Row):
    script: list[int] = field(default_factory=list)

    def accept(self, token: int, logprob: float) -> None:
        super().accept(self.script[len(self.answer)], logprob)


def _write(decoder: Decoder, task: Task) -> list[list[int]]:
    """A scripted row has the usual limit, so that the decoder does not know where it will end."""
    instruction, limit = np.array(task.instruction, np.int32), PredictConfig().max_new_tokens
    rows = [ScriptedRow(limit, ids[-1:], script=ids) if task.scripted else Row(len(ids)) for ids in task.answers]
    requests = (Request(at, instruction, np.array(task.messages[at], np.int32), [row]) for at, row in enumerate(rows))
    for _ in decoder.decode(requests):
        pass
    return [row.answer + ([] if row.stop is None else [row.stop]) for row in rows]


def _decode(decoder: Decoder, pieces: list[str], task: Task) -> Outcome:
    decoder.drafter = Drafter(task.known, pieces) if pieces else None  # a used one has learnt these very answers
    decoder.counts = Counter()
    outcome = timed(partial(_write, decoder), task)
    outcome.values.update(counts=dict(decoder.counts), needed=task.work.tokens)
    return outcome


@contextmanager
def decoding(model: Any, pieces: list[str], task: Task, **options: Any) -> Iterator[Decode]:
    """Without the `pieces` that spell the tokens, there are no drafts."""
    decoder = Decoder(model, **options)
    decode = partial(_decode, decoder, pieces)
    if model.device.type == "cuda":  # compiles the kernels and records the graphs
        decode(task.first(2 * decoder.rows))
    yield decode


@contextmanager
def _without_layers(pieces: list[str], task: Task) -> Iterator[Decode]:
    """What the host does for a GPU: the decoder at a GPU's batch sizes, with no layers and next to no head."""
    shape = replace(MODELS["tiny"], vocabulary=2)

    def no_layers(_: passes.Passes, inputs: torch.Tensor, layout: PagedLayout, *runs: object) -> torch.Tensor:
        layout.tables(inputs.device, _GROUP, _TILES)
        return torch.zeros(inputs.shape[1], shape.hidden)

    model = models.seeded_model(shape, torch.float32).cpu()
    with patch.object(passes.Passes, "_run", no_layers), decoding(model, pieces, task, sizes=SIZES["cuda"]) as decode:
        yield decode


def ours(recorder: Recorder, model: str, runs: Runs, limits: Sequence[float]) -> None:
    """The model is loaded as `predict` loads it, with the same kernels."""
    with tempfile.TemporaryDirectory() as folder:
        models.save_model(MODELS[model], recorder.dtype, Path(folder))
        device.release()
        merged = MergedModel(ModelSource.resolve(folder), recorder.precision, place=str(device.DEVICE))
    spelt = [f"<{token}>" for token in range(MODELS[model].vocabulary)]
    for ending, pieces in (("", spelt), (" without drafts", [])):
        opened = partial(decoding, merged.model, pieces, backend=merged.backend)
        measure(recorder, Side("ours" + ending, opened), model, runs, limits)
        measure(recorder, Side("host" + ending, partial(_without_layers, pieces)), model, runs[:1], limits)
