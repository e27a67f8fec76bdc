"""The config file's schema. docs/config.md describes each key."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pvminer_fast.errors import UserError
from pvminer_fast.pipeline.arms import CompareConfig
from pvminer_fast.pipeline.settings import PredictConfig, ReportConfig, SplitConfig
from pvminer_fast.schema import Section, merge, parse_yaml, validate, with_numbers
from pvminer_fast.text_files import read_text

_NUMBER_AS_NAME = BeforeValidator(lambda value: str(value) if type(value) is int else value)
UserPath = Annotated[Path, _NUMBER_AS_NAME, AfterValidator(Path.expanduser)]
Share = Annotated[float, Field(ge=0, le=1)]
PairKind = Literal["confusion", "missing", "extra"]


class DataConfig(Section):
    train: UserPath
    validation: UserPath | None = None
    test: UserPath | None = None
    codebook: str = "pv-miner"
    group_by: str | None = None
    system: str | None = None
    template: str | None = None
    max_tokens: PositiveInt | Literal["auto"] = "auto"
    too_long: Literal["refuse", "drop"] = "refuse"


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


class ObjectiveConfig(Section):
    """The defaults below are the baselines'; `_OBJECTIVE_DEFAULTS` holds what each objective changes."""

    name: Literal["pvminer", "sft", "dpo", "ipo", "simpo", "cal_dpo", "dpop"] = "pvminer"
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

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, values: Any) -> Any:
        values = {"name": values} if isinstance(values, str) else values
        if not isinstance(values, dict):
            return values
        return merge(_OBJECTIVE_DEFAULTS.get(str(values.get("name", "pvminer")), {}), values)

    @property
    def uses_pairs(self) -> bool:
        return self.name != "sft"

    @property
    def uses_reference(self) -> bool:
        return self.name not in ("sft", "simpo")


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
    cuda_graphs: bool = True
    offload: Literal["none", "optimizer", "all"] = "none"
    save_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 2
    validate_every: PositiveInt | None = None
    saved_adapters: PositiveInt = 3
    reference_cache: UserPath | None = None


# The keys of `training` that change the trained weights by more than rounding. The others may change on resuming.
RESULT_KEYS = frozenset(
    {"epochs", "max_steps", "examples_per_step", "learning_rate", "warmup_ratio", "weight_decay", "max_grad_norm"}
)
# Those of `deepspeed` that do: they clip, or lower the precision.
_DEEPSPEED_RESULT_KEYS = (
    "gradient_clipping",
    "communication_data_type",
    "data_types.grad_accum_dtype",
    "torch_autocast.enabled",
    "torch_autocast.dtype",
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
)
_DEEPSPEED_KEYS_WE_SET = {
    "train_batch_size": "examples_per_step",
    "train_micro_batch_size_per_gpu": "tokens_per_micro_batch",
    "gradient_accumulation_steps": "examples_per_step",
    "managed_gradient_accumulation": "examples_per_step",
    "optimizer": "learning_rate",
    "scheduler": "warmup_ratio",
    "fp16": "precision",
    "bf16": "precision",
}


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as `key.path` and value."""
    for key, value in values.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


class Config(Section):
    version: Literal[1] = 1
    model: str
    output_dir: UserPath
    seed: NonNegativeInt = 0
    data: DataConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    pairs: PairsConfig = PairsConfig()
    lora: LoraConfig | None = LoraConfig()
    training: TrainingConfig = TrainingConfig()
    sft: dict[str, Any] = Field(default_factory=dict)
    deepspeed: Annotated[dict[str, Any], BeforeValidator(with_numbers)] = Field(default_factory=dict)
    launcher: str | None = None
    split: SplitConfig = SplitConfig()
    predict: PredictConfig = PredictConfig()
    report: ReportConfig = ReportConfig()
    compare: CompareConfig = CompareConfig()

    @model_validator(mode="after")
    def _check_sft_keys(self) -> Self:
        _ = self.sft_training
        return self

    @field_validator("deepspeed")
    @classmethod
    def _check_deepspeed_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() & _DEEPSPEED_KEYS_WE_SET.keys():
            raise ValueError(f"`{key}` cannot be set here. Use `training.{_DEEPSPEED_KEYS_WE_SET[key]}`.")
        zero = values.get("zero_optimization", {})
        if not isinstance(zero, dict) or zero.get("stage", 3) != 3:
            raise ValueError("`zero_optimization` must be a section, and its `stage` can only be 3.")
        return values

    @property
    def deepspeed_result_settings(self) -> dict[str, Any]:
        """The `deepspeed` settings that change the trained weights by more than rounding; None where not given."""
        given = dict(flatten(self.deepspeed))
        return {f"deepspeed.{key}": given.get(key) for key in _DEEPSPEED_RESULT_KEYS}

    @property
    def sft_training(self) -> TrainingConfig:
        """`training` as the SFT stage of `run` uses it."""
        return validate(TrainingConfig, self.training.model_dump() | self.sft, "sft")


def shipped_configs() -> dict[str, Path]:
    """`configs/` is installed inside the package, and lies beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, or a shipped config by name, and apply `key.path=value` overrides."""
    shipped = shipped_configs()
    path = Path(source).expanduser()
    if not path.is_file() and str(source) not in shipped:
        raise UserError(f"{source}: no such config file. Give a YAML file's path, or a shipped name such as `demo`.")
    values = parse_yaml(read_text(path if path.is_file() else shipped[str(source)]), source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold `key: value` lines, with at least model, output_dir and data.train.")
    values = {key: value for key, value in values.items() if value is not None or key == "lora"}
    if isinstance(values.get("objective"), str):
        values["objective"] = {"name": values["objective"]}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"`{override}` is not an override. Write it as key.path=value.")
        value = parse_yaml(text, key)
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value)
    return validate(Config, values, source)
