"""Our `reward` steps. Random weights write no real answers, so both ends of the range are timed.

`unlike` samples are the model's own noise, with random rewards: they share no token, and no draft is right.
`near-copies` follow a script, the gold answer and its three rejected ones in turn, while every pass is computed.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np

from benchmarks.cases import models
from benchmarks.cases.prediction.ours import ScriptedRow
from benchmarks.cases.reward import SAMPLES, answer_tokens
from benchmarks.cases.whole_run import write_run
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import Config, ObjectiveConfig, load_config
from pvminer_fast.config.schema import merge
from pvminer_fast.inference.rows import Request, Row
from pvminer_fast.planning.results import Result
from pvminer_fast.training import ranks, reward_trainer, sampling
from pvminer_fast.training.job import trainer_for
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.model import load_model

_WARM_UPS = 12 if device.ON_GPU else 1  # a GPU records its graphs
_FIGURES = ("sampling_seconds", "tokens/computed", "tokens/pairwise", "samples/distinct")


def _time_steps(row: Result, config: Config, length: int | None) -> None:
    """Without a `length`, the samples are scripted."""
    tokenizer, [path] = ChatTokenizer.load(config.model), config.data.files("train")
    examples = load_examples(path, config, tokenizer)
    with_pairs = load_examples(path, config.model_copy(update={"objective": ObjectiveConfig()}), tokenizer)
    scripts = {one.rest.tobytes(): [ids.tolist() for ids, _ in one.answers] for one in with_pairs}

    def request(index: int, instruction: np.ndarray, rest: np.ndarray, rows: list[Row]) -> Request:
        own = [
            Row(length, (), one.noise) if length else ScriptedRow(one.limit, one.stops, one.noise, script=script)
            for one, script in zip(rows, cycle(scripts[rest.tobytes()]))
        ]
        return Request(index, instruction, rest, own)

    setup, figures = Setup.resolve(config, tokenizer.source.config), []
    trainer = trainer_for(setup, tokenizer, examples, ())(load_model(tokenizer.source, setup), examples)
    with ExitStack() as stack:
        stack.enter_context(closing(trainer.engine))
        stack.enter_context(patch.object(sampling, "Request", request))
        if length:
            random = np.random.default_rng(0).random
            stack.enter_context(patch.object(reward_trainer, "rewards", lambda _, cut_off, *__: random(cut_off.shape)))
        last = device.clock()
        for step in trainer.steps():
            figures.append(trainer.step(step))
            row.seconds.append(device.clock() - last)
            last += row.seconds[-1]
    row.seconds = row.seconds[_WARM_UPS:]
    row.values = {name: mean(one[name] for one in figures[_WARM_UPS:]) for name in _FIGURES}


def ours(recorder: Recorder, model: str, workloads: Sequence[str], messages: int, repeats: int) -> None:
    steps = _WARM_UPS + repeats
    training = {"max_steps": steps, "examples_per_step": messages, "learning_rate": models.LEARNING_RATE}
    changes = {"objective": {"name": "reward", "samples": SAMPLES}, "training": training}
    for workload in workloads:
        with ranks.process_group(), tempfile.TemporaryDirectory() as folder:
            values = write_run(Path(folder), model, workload, steps * messages, recorder.precision)
            config = load_config(merge(values, changes))
            named = {"side": "ours", "model": model, "workload": workload, "messages": messages}
            for samples, length in (("unlike", answer_tokens(model, workload)), ("near-copies", None)):
                with recorder.measuring("reward", **named, samples=samples) as row:
                    _time_steps(row, config, length)
