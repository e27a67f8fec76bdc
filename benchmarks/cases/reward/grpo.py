"""TRL's `GRPOTrainer`, at the fastest settings that a short search finds.

Its prompts all have the mean length, and so do its samples, so it computes no padding. It has no reference model.
"""

import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import trl
from datasets import Dataset

from benchmarks.cases.peer_steps import StepTimer, peft_model, training_arguments
from benchmarks.cases.prediction.continuous import batching_options
from benchmarks.cases.prediction.method import Settings, search
from benchmarks.cases.reward import SAMPLES, answer_tokens
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.cases.words import spell, word_tokenizer, words
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.planning.workloads import make_examples


def _rewards(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def _steps(model: Any, name: str, workload: str, messages: int, steps: int, settings: Settings) -> list[float]:
    """The seconds of each. `generation` is the cache that `generate` uses, or the rows of continuous batching."""
    vocabulary, length = MODELS[name].vocabulary, answer_tokens(name, workload)
    examples = make_examples(replace(WORKLOADS[workload], variation=0), vocabulary, steps * messages)
    spellings, generation = words(vocabulary), settings["generation"]
    size = min(settings["micro_batch"], messages * SAMPLES)
    options: dict[str, Any] = {"cache_implementation": generation, "generation_kwargs": {"use_cache": True}}
    if isinstance(generation, int):
        batching = batching_options(examples[0].prompt_length + length, "sdpa", generation, 32, 1024)
        options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": batching}
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            **training_arguments(folder, size, messages * SAMPLES // size, steps),
            **options,
            num_generations=SAMPLES,
            max_completion_length=length,
            beta=0.0,
            bf16=False,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        prompts = Dataset.from_list([{"prompt": spell(example.prompt, spellings)} for example in examples])
        timer = StepTimer()
        trl.GRPOTrainer(
            model, _rewards, arguments, prompts, processing_class=word_tokenizer(vocabulary), callbacks=[timer]
        ).train()
    return timer.seconds


def _choices(long: bool) -> dict[str, list[Any]]:
    if device.ON_GPU:
        return {"micro_batch": [4, 8] if long else [64], "generation": ["dynamic", 16 if long else 64]}
    generation = ["dynamic", "static", *([1, 2] if long else [32])]
    return {"micro_batch": [1, 2] if long else [8, 4, 16], "generation": generation}


def grpo(recorder: Recorder, model: str, workloads: Sequence[str], messages: int, repeats: int) -> None:
    """Under an instruction, a CPU's search takes steps of a quarter of the messages."""
    held = peft_model(MODELS[model], recorder.dtype)
    for workload in workloads:
        with recorder.measuring("reward", side="trl", model=model, workload=workload, messages=messages) as row:
            steps, long = partial(_steps, held, model, workload), WORKLOADS[workload].instruction > 0
            few = max(1, messages // 4) if long and not device.ON_GPU else messages
            tried = search(lambda settings: steps(few, 1, settings)[0] * messages / few, _choices(long))  # noqa: B023
            row.seconds = steps(messages, repeats, tried[0]["settings"])
            row.values = {"best": tried[0]["settings"], "tried": tried}
