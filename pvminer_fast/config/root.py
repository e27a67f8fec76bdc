"""The whole config."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    model_validator,
)

from pvminer_fast.config.arms import CompareConfig
from pvminer_fast.config.pipeline import ReportConfig, RunPredictConfig, SplitConfig
from pvminer_fast.config.schema import Section, flatten, validate
from pvminer_fast.config.sections import (
    NEEDS_WHOLE_WEIGHTS,
    RESULT_KEYS,
    DataConfig,
    LoraConfig,
    ObjectiveConfig,
    PairsConfig,
    TrainingConfig,
    UserPath,
)
from pvminer_fast.config.zero import DEEPSPEED_RESULT_KEYS, DeepSpeedSettings
from pvminer_fast.errors import UserError


def _as_list(value: Any) -> Any:
    return [] if value == "none" else [value] if isinstance(value, str) else value


class Config(Section):
    version: Literal[1] = 1
    model: str
    base_model: str | None = None
    output_dir: UserPath
    seed: NonNegativeInt = 0
    data: DataConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    pairs: PairsConfig = PairsConfig()
    lora: LoraConfig | None = LoraConfig()
    quantize: Literal["nf4"] | None = None
    training: TrainingConfig = TrainingConfig()
    sft: dict[str, Any] = Field(default_factory=dict)
    deepspeed: DeepSpeedSettings = Field(default_factory=dict)
    launcher: str | None = None
    report_to: Annotated[tuple[Literal["wandb", "mlflow"], ...], BeforeValidator(_as_list)] = ()
    split: SplitConfig = SplitConfig()
    predict: RunPredictConfig = RunPredictConfig()
    report: ReportConfig = ReportConfig()
    compare: CompareConfig = CompareConfig()

    @model_validator(mode="after")
    def _check_sft_keys(self) -> Self:
        _ = self.sft_training
        return self

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        """Now, and not after `run` has trained SFT."""
        if self.objective.uses_samples and (self.training.shard_weights is True or self.training.offload == "all"):
            raise ValueError(NEEDS_WHOLE_WEIGHTS)
        if self.compare.votes and not self.predict.samples:
            raise ValueError("`compare.votes` needs `predict.samples`")
        return self

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        if self.split.folds and self.data.test:
            raise ValueError("`split.folds` makes its own test sets. Move the file of `data.test` into `data.train`")
        return self

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.quantize:
            self.check_nf4()
        return self

    def check_nf4(self) -> None:
        """Refuse the settings that cannot train on weights in NF4."""
        zero = self.deepspeed.get("zero_optimization", {})
        conflicts = {
            "lora: null": self.lora is None,
            "training.shard_weights: true": self.training.shard_weights is True,
            "training.offload: all": self.training.offload == "all",
            "deepspeed.zero_optimization.offload_param": "offload_param" in zero,
        }
        for name in (name for name, present in conflicts.items() if present):
            raise UserError(f"Weights in NF4 stay frozen and whole on each GPU, which `{name}` contradicts. Remove it.")

    @property
    def result_settings(self) -> dict[str, Any]:
        """The settings that change the trained weights by more than rounding. With its inputs, they identify a run."""
        sections: dict[str, Any] = {"seed": True, "lora": True}
        sections |= {"objective": self.objective.result_keys, "training": set(RESULT_KEYS)}
        given = {key: value for key, value in flatten(self.deepspeed) if value is not None}
        own = {f"deepspeed.{key}": given[key] for key in DEEPSPEED_RESULT_KEYS if key in given}
        return (
            self.model_dump(mode="json", include=sections)
            | own
            | ({"quantize": self.quantize} if self.quantize else {})
        )

    @property
    def sft_training(self) -> TrainingConfig:
        """`training` as the SFT stage of `run` uses it."""
        return validate(TrainingConfig, self.training.model_dump() | self.sft, "sft")
