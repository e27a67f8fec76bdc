"""What a run found, and where it keeps the data and predictions behind that."""

import json
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import BaseModel, computed_field

from pvminer_fast.annotations.metrics import Difference, Evaluation
from pvminer_fast.annotations.tables import FORMAT_VERSION
from pvminer_fast.pipeline.phrases import percent
from pvminer_fast.storage import check_version

HELD_OUT = ("validation", "test")


def data_name(split: str) -> str:
    return f"data/{split}.jsonl"


def predictions_name(model: str, split: str) -> str:
    return f"predictions/{model}-{split}.jsonl"


class ModelScores(BaseModel):
    title: str
    validation: Evaluation
    test: Evaluation

    @property
    def merit(self) -> float:
        """What chooses the model to export: the mean of its four F1 scores on validation. Test data never does."""
        return fmean(metric.f1 for metric in self.validation.metrics.values())


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    models: dict[str, ModelScores]  # `sft`, then `preference` unless the objective is sft

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = json.loads(path.read_bytes())
        check_version(path, stored["format_version"], FORMAT_VERSION)
        return cls.model_validate(stored)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exported(self) -> str:
        """The model that did best on validation; SFT on a tie."""
        return max(self.models, key=lambda name: self.models[name].merit)

    @property
    def gains(self) -> dict[str, Difference]:
        """Of preference training over SFT, on test."""
        return (self.models["preference"].test.against_baseline or {}) if "preference" in self.models else {}

    @property
    def verdict(self) -> str:
        if "preference" not in self.models:
            return "The objective is sft, so the SFT model is exported."
        ours, theirs = (percent(self.models[name].merit) for name in ("preference", "sft"))
        beat, which = ("beat", "its") if self.exported == "preference" else ("did not beat", "the SFT")
        figures = f"mean F1 {ours} against {theirs}"
        return f"Preference training {beat} SFT on validation ({figures}), so {which} model is exported."
