"""PVminerLLM2 training for structured extraction from patient text. docs/api.md describes these functions.

Each imports what it needs when it is called, so that importing the package costs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pvminer_fast.errors import UserError

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from torch import Tensor

    from pvminer_fast.annotations.codebook import Codebook
    from pvminer_fast.annotations.scores import Evaluation
    from pvminer_fast.annotations.tables import Data
    from pvminer_fast.config.loading import ConfigSource
    from pvminer_fast.pipeline.comparison import Comparison
    from pvminer_fast.pipeline.results import Results
    from pvminer_kernels import Backend

__all__ = ["UserError", "answer_logprobs", "compare", "evaluate", "predict", "run", "train"]


def run(config: ConfigSource, *overrides: str) -> Results:
    """Go from annotated messages to a scored, exported model and a report in `output_dir`, and return the scores."""
    from pvminer_fast.annotations.given import config_with_files
    from pvminer_fast.pipeline.run import run

    with config_with_files(config, overrides) as settings:
        return run(settings)


def train(config: ConfigSource, *overrides: str) -> Path:
    """Train one stage, or resume it, and return the folder of the adapter or model. Call it on every rank."""
    from pvminer_fast.annotations.given import config_with_files
    from pvminer_fast.training import train

    with config_with_files(config, overrides) as settings:
        return train(settings)


def compare(config: ConfigSource, *overrides: str) -> Comparison:
    """Train and score objectives, ablations and seeds side by side, and return the figures."""
    from pvminer_fast.annotations.given import config_with_files
    from pvminer_fast.pipeline.compare import compare

    with config_with_files(config, overrides) as settings:
        return compare(settings)


def predict(
    model: str | PathLike[str], data: Data, output: str | PathLike[str] | None = None, **options: Any
) -> list[dict[str, Any]]:
    """A row for each message, in order, with its `triples`. With `output`, the rows are also written and resumed.

    `data` is a path, a list of texts or rows, a DataFrame or a Dataset. `options` are those of `pvminer-fast predict`.
    """
    from pvminer_fast.inference.request import predict_with

    return list(predict_with(model, data, output, **options).rows())


def evaluate(
    gold: Data,
    predictions: Data,
    codebook: str | PathLike[str] | Codebook | None = None,
    *,
    baseline: Data | None = None,
    group_by: str | None = None,
    columns: Mapping[str, str] | None = None,
    disagreement: str = "refuse",
) -> Evaluation:
    """Score what `predict` gave, or other annotations, against annotated messages."""
    from pvminer_fast.annotations import files
    from pvminer_fast.annotations.codebook import Codebook
    from pvminer_fast.config import ReadingConfig
    from pvminer_fast.config.schema import validate

    reading = validate(ReadingConfig, {"columns": columns or {}, "disagreement": disagreement}, "evaluate")
    book = Codebook.load(codebook) if codebook else None
    return files.evaluate(gold, predictions, book, baseline=baseline, group_by=group_by, reading=reading)


def answer_logprobs(
    model: Any, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]], *, backend: Backend = "auto"
) -> list[Tensor]:
    """For each answer, the differentiable fp32 log-prob of each of its tokens after its prompt.

    `model` is a transformers or PEFT model. Tokens that the sequences share are computed once, and no logits are kept.
    Raises `UserError` where that would not give the model's own result.
    """
    from pvminer_fast.batching import logprobs

    return logprobs.answer_logprobs(model, prompts, answers, backend)
