"""The config sections that only `pvminer-fast run` reads. docs/pipeline.md describes each key."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pvminer_fast.config.schema import Section

HeldOut = Annotated[float, Field(gt=0, lt=1)]
RUN_DEFAULTS = {"class_weights": "none"}  # of `objective`. docs/study.md gives the evidence
AGREEMENT: Final = "agreement"
VoteRule = Literal["agreement"] | Annotated[float, Field(gt=0, le=1)]  # a number is the share that a triple needs


class SplitConfig(Section):
    """The shares of `data.train` held out for a split that the config does not name."""

    validation: HeldOut = 0.1
    test: HeldOut = 0.2
    folds: Annotated[int, Field(ge=2)] | None = None  # each is the test set once

    @model_validator(mode="after")
    def _leave_some_to_train_on(self) -> Self:
        if self.folds and self.test != type(self).model_fields["test"].default:
            raise ValueError("with `folds`, each fold is the test set once. Leave `test` out")
        if self.validation + self.shares["test"] >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self

    @property
    def shares(self) -> dict[str, float]:
        return {"validation": self.validation, "test": 1 / self.folds if self.folds else self.test}


class PredictConfig(Section):
    """How answers are generated."""

    max_new_tokens: PositiveInt = 1024
    batch_size: PositiveInt | Literal["auto"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    constrained: bool = False
    samples: PositiveInt | None = None  # None is one greedy answer
    temperature: PositiveFloat = 0.8
    seed: NonNegativeInt = 0
    vote: Literal["auto"] | VoteRule = "auto"
    drafts: bool = True
    kernels: Literal["auto", "triton", "torch"] = "auto"

    @model_validator(mode="after")
    def _sample_only_with_samples(self) -> Self:
        for name in ("temperature", "seed", "vote") if self.samples is None else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"`{name}` is for sampling. Give `samples` too, or leave it out")
        return self

    @property
    def greedy(self) -> "PredictConfig":
        return PredictConfig(**self.model_dump(exclude={"samples", "temperature", "seed", "vote"}))

    @property
    def sampling(self) -> dict[str, object]:
        return self.model_dump(include={"samples", "temperature", "seed"}) if self.samples else {}

    @property
    def result_settings(self) -> dict[str, object]:
        """The settings that change the replies. Those that are off are left out, as stored keys are without them."""
        return (
            self.model_dump(include={"max_new_tokens", "precision", *["constrained"] * self.constrained})
            | self.sampling
            | ({} if self.vote == "auto" else {"vote": self.vote})
        )


class RunPredictConfig(PredictConfig):
    """`run` and `compare` score greedy answers, and use the samples for their votes."""

    samples: PositiveInt | None = 8


class ReportConfig(Section):
    """What the report shows."""

    examples: Annotated[int, Field(ge=0)] = 0  # test messages shown with their errors; any puts patient text in it
