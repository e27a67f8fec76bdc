"""The `compare` section of the config, and the arms that it knows by name. docs/compare.md describes each."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from pvminer_fast.config.schema import Section

BASELINE, CONTROL = "sft", "sft-continued"


class Arm(Section):
    """What one arm changes in the config's sections of these names."""

    objective: dict[str, Any] = Field(default_factory=dict)
    pairs: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)

    @field_validator("objective", mode="before")
    @classmethod
    def _accept_a_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


_UNIT_WEIGHTS = {"code": 1, "sub_code": 1, "span": 1, "scaffold": 1}
NAMED_ARMS = {
    CONTROL: Arm(objective={"name": "sft"}),
    **{name: Arm(objective={"name": name}) for name in ("dpo", "ipo", "simpo", "cal_dpo", "dpop", "pvminer", "reward")},
    "no-class-weights": Arm(objective={"name": "pvminer", "class_weights": "none"}),
    "no-gate": Arm(objective={"name": "pvminer", "gate_weight": 0}),
    "no-token-weights": Arm(objective={"name": "pvminer", "weights": _UNIT_WEIGHTS}),
    "no-confusions": Arm(objective={"name": "pvminer"}, pairs={"labels": "uniform"}),
}
_DEFAULT_ARMS = (CONTROL, "dpo", "pvminer", "no-class-weights")


class CompareConfig(Section):
    arms: dict[str, Arm] = Field(default={name: NAMED_ARMS[name] for name in _DEFAULT_ARMS}, min_length=1)
    votes: tuple[str, ...] = ()  # the arms, and `sft`, that are scored with a vote too
    seeds: tuple[NonNegativeInt, ...] = ()  # none: the config's `seed`
    splits: Annotated[tuple[Literal["validation", "test"], ...], Field(min_length=1)] = ("validation", "test")

    @model_validator(mode="after")
    def _vote_over_arms(self) -> Self:
        if unknown := [name for name in self.votes if name != BASELINE and name not in self.arms]:
            raise ValueError(f"`votes` names `{unknown[0]}`, which is neither `{BASELINE}` nor one of `arms`")
        return self

    @field_validator("seeds", "splits", "votes")
    @classmethod
    def _refuse_repeats(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(set(values)) < len(values):
            raise ValueError("a value is given twice")
        return values

    @field_validator("arms", mode="before")
    @classmethod
    def _look_up_names(cls, arms: Any) -> Any:
        """A list holds names and `{name: changes}` entries. In a mapping, a name without changes is looked up."""
        if isinstance(arms, list):
            entries = [item for arm in arms for item in (arm.items() if isinstance(arm, dict) else [(str(arm), None)])]
            if len(arms := dict(entries)) < len(entries):
                raise ValueError("an arm is given twice")
        if not isinstance(arms, dict):
            return arms
        for name, changes in arms.items():
            if name == BASELINE:
                raise ValueError(f"`{BASELINE}` is always scored. For more steps of it, use `{CONTROL}`.")
            if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", str(name)):
                raise ValueError(f"`{name}` names files too, so use only a-z, 0-9, `.`, `_` and `-`.")
            if changes is None and name not in NAMED_ARMS:
                raise ValueError(f"`{name}` is not a named arm. Give its changes, or use {', '.join(NAMED_ARMS)}.")
        return {name: NAMED_ARMS[name] if changes is None else changes for name, changes in arms.items()}
