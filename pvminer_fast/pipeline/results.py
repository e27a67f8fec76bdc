"""What a run found, and where it keeps the data and predictions behind that."""

from statistics import fmean

from pydantic import BaseModel, computed_field

from pvminer_fast.annotations.scores import Difference, Evaluation
from pvminer_fast.files.records import Record
from pvminer_fast.pipeline.phrases import percent

HELD_OUT = ("validation", "test")


def data_name(split: str) -> str:
    return f"data/{split}.jsonl"


def predictions_name(model: str, split: str) -> str:
    return f"predictions/{model}-{split}.jsonl"


def merit(validation: Evaluation) -> float:
    """What chooses among models: the mean of the F1 scores that apply, on validation. Test data never does."""
    return fmean(metric.f1 for metric in validation.metrics.values() if metric.f1 is not None)


class ModelScores(BaseModel):
    title: str
    validation: Evaluation
    test: Evaluation
    candidates: dict[str, float] = {}  # the merit of each saved adapter, the latest first; the scores are the best's

    @property
    def choice(self) -> str | None:
        if not self.candidates:
            return None
        merits = ", ".join(percent(value) for value in reversed(self.candidates.values()))
        best = max(self.candidates, key=self.candidates.__getitem__)
        return f"{self.title}: the saved adapters have mean F1 {merits} on validation, so {best} is used."


class Results(Record):
    models: dict[str, ModelScores]  # `sft`, then `preference` unless the objective is sft
    margin: float = 0.0  # what preference training must gain in merit: one standard error of that gain

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exported(self) -> str:
        """SFT, unless preference training beat it on validation by more than the margin."""
        merits = {name: merit(model.validation) for name, model in self.models.items()}
        return "preference" if merits.get("preference", 0) > merits["sft"] + self.margin else "sft"

    @property
    def gains(self) -> dict[str, Difference | None]:
        """Of preference training over SFT, on test."""
        return (self.models["preference"].test.against_baseline or {}) if "preference" in self.models else {}

    @property
    def notes(self) -> list[str]:
        """On the test scores. They depend on the gold alone, so both models have the same."""
        return self.models["sft"].test.notes

    @property
    def verdict(self) -> str:
        """Which adapters were chosen, and which model is exported."""
        return " ".join(filter(None, [*(model.choice for model in self.models.values()), self._why_exported]))

    @property
    def _why_exported(self) -> str:
        if "preference" not in self.models:
            return "The objective is sft, so the SFT model is exported."
        ours, theirs = (percent(merit(self.models[name].validation)) for name in ("preference", "sft"))
        beat, which = ("beat", "its") if self.exported == "preference" else ("did not beat", "the SFT")
        figures = f"mean F1 {ours} against {theirs}; a gain counts above its standard error, {percent(self.margin)}"
        return f"Preference training {beat} SFT on validation ({figures}), so {which} model is exported."
