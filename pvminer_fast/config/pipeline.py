"""The config sections that only `pvminer-fast run` reads. docs/pipeline.md describes each key."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pvminer_fast.config.schema import Section

HeldOut = Annotated[float, Field(gt=0, lt=1)]


class SplitConfig(Section):
    """The shares of `data.train` held out for a split that the config does not name."""

    validation: HeldOut = 0.1
    test: HeldOut = 0.2

    @model_validator(mode="after")
    def _leave_some_to_train_on(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self


class PredictConfig(Section):
    """How answers are generated."""

    max_new_tokens: PositiveInt = 1024
    batch_size: PositiveInt = 64
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    constrained: bool = False

    @property
    def result_settings(self) -> dict[str, object]:
        """The settings that change the replies. Unconstrained runs keep the stage keys that they have always had."""
        return self.model_dump(exclude={"batch_size"} if self.constrained else {"batch_size", "constrained"})


class ReportConfig(Section):
    """What the report shows."""

    examples: Annotated[int, Field(ge=0)] = 0  # test messages shown with their errors; any puts patient text in it
