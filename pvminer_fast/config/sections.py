"""The sections that say what is trained on, and how."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pvminer_fast.config.schema import Section, merge

_NUMBER_AS_NAME = BeforeValidator(lambda value: str(value) if type(value) is int else value)
UserPath = Annotated[Path, _NUMBER_AS_NAME, AfterValidator(Path.expanduser)]
Share = Annotated[float, Field(ge=0, le=1)]
PairKind = Literal["confusion", "missing", "extra"]


WINDOW = 3000  # characters
Window = Annotated[int, Field(ge=100)]
Disagreement = Literal["refuse", "majority", "union", "first"]


class ReadingConfig(Section):
    """How a file's rows become messages."""

    columns: dict[str, str] = Field(default_factory=dict)  # ours: theirs
    documents: UserPath | None = None
    uncoded: Literal["empty", "skip"] = "empty"
    disagreement: Disagreement = "refuse"
    group_by: str | None = None
    window: Window | None = WINDOW


class DataConfig(ReadingConfig):
    train: UserPath | Annotated[tuple[UserPath, ...], Field(min_length=1)]
    validation: UserPath | None = None
    test: UserPath | None = None
    codebook: str = "pv-miner"
    system: str | None = None
    template: str | None = None
    max_tokens: PositiveInt | Literal["auto"] = "auto"
    too_long: Literal["refuse", "drop"] = "refuse"

    def files(self, split: str) -> tuple[Path, ...]:
        given = getattr(self, split)
        return given if isinstance(given, tuple) else (given,) if given else ()

    def named(self, split: str) -> str:
        """What a message calls the split's files."""
        return ", ".join(map(str, self.files(split)))

    @property
    def inputs(self) -> list[Path]:
        return [path for key in ("train", "validation", "test", "documents") for path in self.files(key)]


class RoleWeights(Section):
    code: NonNegativeFloat = 1.0
    sub_code: NonNegativeFloat = 1.0
    span: NonNegativeFloat = 1.0
    scaffold: NonNegativeFloat = 1.0
    divergence: NonNegativeFloat = 0.0


_OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "pvminer": {
        "gate_weight": 0.5,
        "weights": {"code": 1.1, "sub_code": 1.2, "span": 1.1, "scaffold": 0.0},
        "class_weights": "inverse_frequency",
    },
    "simpo": {"beta": 2.0},
    "dpop": {"beta": 0.3},
}


_REWARD_KEYS = frozenset({"samples"})
NEEDS_WHOLE_WEIGHTS = (
    "`objective.name: reward` needs whole weights on each rank, and this job would shard them. Set "
    "`training.shard_weights: false` without `training.offload: all`, or `objective.name: pvminer`."
)


class ObjectiveConfig(Section):
    """The defaults below are the baselines'; `_OBJECTIVE_DEFAULTS` holds what each objective changes."""

    name: Literal["pvminer", "sft", "dpo", "ipo", "simpo", "cal_dpo", "dpop", "reward"] = "pvminer"
    beta: PositiveFloat = 0.5
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.66
    gate_weight: NonNegativeFloat = 0.0
    gate_scaffold: NonNegativeFloat = 1.0
    weights: RoleWeights = RoleWeights()
    normalize: bool = False
    class_weights: Literal["inverse_frequency", "effective_number", "none"] = "none"
    class_weight_power: NonNegativeFloat = 1.0
    margin: float = 0.5
    penalty: NonNegativeFloat = 50.0
    samples: Annotated[int, Field(ge=2)] = 8

    @model_validator(mode="wrap")
    @classmethod
    def _fill_defaults(cls, values: Any, build: ModelWrapValidatorHandler[Self]) -> Self:
        values = {"name": values} if isinstance(values, str) else values
        if not isinstance(values, dict):
            return build(values)
        objective = build(merge(_OBJECTIVE_DEFAULTS.get(str(values.get("name", "pvminer")), {}), values))
        objective.model_fields_set.intersection_update(values)  # a default is not something that the user gave
        return objective

    @model_validator(mode="after")
    def _refuse_keys_of_others(self) -> Self:
        for key, field in type(self).model_fields.items():
            if key != "name" and (key in _REWARD_KEYS) != self.uses_samples and getattr(self, key) != field.default:
                raise ValueError(f"`{self.name}` does not use `{key}`. Leave it out, or change `objective.name`")
        return self

    def unless_chosen(self, defaults: dict[str, Any]) -> Self:
        """With other defaults, unless the config names an objective or says how to weigh the classes."""
        chosen = self.model_fields_set & {"name", "class_weights", "class_weight_power"}
        return self if chosen else self.model_copy(update=defaults)

    @property
    def title(self) -> str:
        return self.name + ", no class weights" * (self.name == "pvminer" and self.class_weights == "none")

    @property
    def uses_samples(self) -> bool:
        return self.name == "reward"

    @property
    def uses_pairs(self) -> bool:
        return self.name not in ("sft", "reward")

    @property
    def uses_reference(self) -> bool:
        return self.uses_pairs and self.name != "simpo"

    @property
    def result_keys(self) -> set[str]:
        """The keys that can change its result."""
        return {"name", *_REWARD_KEYS} if self.uses_samples else type(self).model_fields.keys() - _REWARD_KEYS


class PairsConfig(Section):
    kinds: Annotated[tuple[PairKind, ...], Field(min_length=1)] = ("confusion", "missing", "extra")
    labels: Literal["confusions", "uniform"] = "confusions"


DEFAULT_RANK, DEFAULT_ALPHA = 16, 32.0


class LoraConfig(Section):
    """A key left out is the adapter's own when `model` is an adapter, and otherwise the default."""

    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None


class TrainingConfig(Section):
    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None
    examples_per_step: PositiveInt = 8
    tokens_per_micro_batch: PositiveInt | Literal["auto"] = "auto"
    learning_rate: NonNegativeFloat = 2.0e-4
    warmup_ratio: Share = 0.1
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    recompute: bool | Literal["auto"] = "auto"
    shard_weights: bool | Literal["auto"] = "auto"
    share_instruction: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = True
    offload: Literal["none", "optimizer", "all"] = "none"
    save_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 2
    validate_every: PositiveInt | None = None
    saved_adapters: PositiveInt = 3
    reference_cache: UserPath | None = None


# The keys of `training` that change the trained weights by more than rounding. The others may change on resuming.
RESULT_KEYS = frozenset(
    {
        "epochs",
        "max_steps",
        "examples_per_step",
        "learning_rate",
        "warmup_ratio",
        "weight_decay",
        "max_grad_norm",
        "precision",
    }
)
