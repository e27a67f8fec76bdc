"""The figures that `evaluate` reports. docs/evaluation.md defines each."""

from statistics import fmean

from pydantic import BaseModel

from pvminer_fast.annotations.tables import FORMAT_VERSION

METRICS = {"code": "Code", "sub_code": "Sub-code", "span": "Span", "triple": "Triple"}


class Score(BaseModel):
    precision: float
    recall: float
    f1: float
    gold: int
    predicted: int


class Metric(BaseModel):
    """A score over all messages. Its shares are null where it does not apply, and `note` then says why."""

    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    gold: int
    predicted: int
    interval: tuple[float, float] | None = None  # 95%, of f1
    macro_f1: float | None = None
    per_class: dict[str, Score] | None = None
    note: str | None = None


class Difference(BaseModel):
    """F1 less the baseline's F1, with a 95% interval from resampling the same messages for both."""

    f1: float
    interval: tuple[float, float]


class Rates(BaseModel):
    """Shares of replies (JSON, cut-off) or of predicted triples (labels, Spans). Null where there are none."""

    valid_json: float | None
    valid_labels: float | None
    verbatim_spans: float | None
    cut_off: float | None


class Evaluation(BaseModel):
    format_version: int = FORMAT_VERSION
    messages: int
    gold_outside_codebook: int  # triples
    code: Metric
    sub_code: Metric
    span: Metric
    triple: Metric
    rates: Rates
    confidence_auroc: float | None = None  # null without both right and wrong triples that have a confidence
    against_baseline: dict[str, Difference | None] | None = None

    @property
    def metrics(self) -> dict[str, Metric]:
        return {name: getattr(self, name) for name in METRICS}

    @property
    def mean_f1(self) -> float:
        """Of the scores that apply. On validation, it is the merit that chooses among models."""
        return fmean(metric.f1 for metric in self.metrics.values() if metric.f1 is not None)

    @property
    def notes(self) -> list[str]:
        return [metric.note for metric in self.metrics.values() if metric.note]
