"""What a run found, and where it keeps the data and predictions behind that."""

from pydantic import BaseModel, computed_field

from pvminer_fast.annotations.scores import Difference, Evaluation
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.config.pipeline import VoteRule
from pvminer_fast.files.records import Record
from pvminer_fast.pipeline.overview import Overview
from pvminer_fast.pipeline.phrases import percent

HELD_OUT = ("validation", "test")
VOTED = "+vote"  # ends the name of a model with its vote
WORTHWHILE = 0.01  # a gain in merit; data that can neither show it nor rule it out is too small


def data_name(split: str) -> str:
    return f"data/{split}.jsonl"


def predictions_name(model: str, split: str) -> str:
    return f"predictions/{model}-{split}.jsonl"


def later_stage(objective: ObjectiveConfig) -> str | None:
    """The name of the stage that trains the SFT model further."""
    return "preference" if objective.uses_pairs else "reward" if objective.uses_samples else None


class ModelScores(BaseModel):
    title: str
    validation: Evaluation
    test: Evaluation
    candidates: dict[str, float] = {}  # the merit of each saved adapter, the latest first
    used: str | None = None  # the one of them that has these scores, unless that is the best

    @property
    def choice(self) -> str | None:
        if not self.candidates:
            return None
        merits = ", ".join(percent(value) for value in reversed(self.candidates.values()))
        best = max(self.candidates, key=self.candidates.__getitem__)
        why = f"and none is clearly better than the last, so {self.used}" if self.used else f"so {best}"
        return f"{self.title}: the saved adapters have mean F1 {merits} on validation, {why} is used."


class VoteScores(BaseModel):
    """Of the exported model. The baseline of `test` is that model's greedy answers."""

    samples: int
    temperature: float
    rule: VoteRule
    candidates: dict[str, float]  # the merit of each rule
    validation: Evaluation
    test: Evaluation
    seconds: float | None = None  # of predicting the test messages
    greedy_seconds: float | None = None


class Results(Record):
    models: dict[str, ModelScores]  # `sft`, then the later stage if there is one
    margin: float = 0.0  # what the later stage must gain in merit
    vote: VoteScores | None = None
    overview: Overview | None = None

    @property
    def later(self) -> str | None:
        return next((name for name in self.models if name != "sft"), None)

    @property
    def _gain(self) -> float:
        return self.models[self.later or "sft"].validation.mean_f1 - self.models["sft"].validation.mean_f1

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exported(self) -> str:
        """SFT, unless the later stage beat it on validation by more than the margin."""
        return self.later if self.later and self._gain > self.margin else "sft"

    @property
    def gains(self) -> dict[str, Difference | None]:
        """Of the later stage over SFT, on test."""
        return (self.models[self.later].test.against_baseline or {}) if self.later else {}

    @property
    def notes(self) -> list[str]:
        """On the test scores. They depend on the gold alone, so both models have the same."""
        return self.models["sft"].test.notes

    @property
    def verdict(self) -> str:
        """Which adapters were chosen, which model is exported, and what a vote gives."""
        parts = [*(model.choice for model in self.models.values()), self._why_exported, self._on_the_vote]
        return " ".join(filter(None, parts))

    @property
    def _why_exported(self) -> str:
        if not self.later:
            return "The objective is sft, so the SFT model is exported."
        ours, theirs = (self.models[name].validation for name in (self.later, "sft"))
        beat, which = ("beat", "its") if self.exported == self.later else ("did not beat", "the SFT")
        figures = f"mean F1 {percent(ours.mean_f1)} against {percent(theirs.mean_f1)}"
        figures += f"; a gain counts above {percent(self.margin)}" if self.margin < 1 else ""
        said = f"{self.later.capitalize()} training {beat} SFT on validation ({figures}), so {which} model is exported."
        if self.exported == "sft" and min(self.margin, self._gain + self.margin) > WORTHWHILE:
            said += f" The validation data ({ours.messages:,} messages) is too small to tell which is better."
        return said

    @property
    def _on_the_vote(self) -> str | None:
        if not (vote := self.vote):
            return None
        ours, theirs = percent(vote.test.mean_f1), percent(self.models[self.exported].test.mean_f1)
        said = f"A vote over {vote.samples} samples, by the rule `{vote.rule}`, has a test mean F1 of {ours}"
        said += f" against {theirs} without it"
        if vote.seconds and vote.greedy_seconds:
            return f"{said}, and took {vote.seconds:,.1f} s against {vote.greedy_seconds:,.1f}."
        return f"{said}."
