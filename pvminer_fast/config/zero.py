"""The `deepspeed` section, which is merged over the ZeRO-3 config that we generate.

It takes only the keys below. A test trains with each of them, as others have changed the gradients without an error.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from pvminer_fast.config.schema import Section, with_numbers

# The keys that change the trained weights by more than rounding: they clip, or lower the precision.
DEEPSPEED_RESULT_KEYS = (
    "gradient_clipping",
    "communication_data_type",
    "data_types.grad_accum_dtype",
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
    "torch_autocast": "precision",
    "activation_checkpointing": "recompute",
}


class _Offload(Section):
    device: Literal["cpu", "none"] | None = None
    pin_memory: bool | None = None


class _Zero(Section):
    stage: Literal[3] | None = None
    overlap_comm: bool | None = None
    contiguous_gradients: bool | None = None
    reduce_scatter: bool | None = None
    reduce_bucket_size: PositiveInt | None = None
    allgather_bucket_size: NonNegativeInt | None = None
    sub_group_size: PositiveInt | None = None
    offload_optimizer: _Offload | None = None
    offload_param: _Offload | None = None
    zero_hpz_partition_size: NonNegativeInt | None = None
    stage3_prefetch_bucket_size: NonNegativeInt | None = None
    stage3_param_persistence_threshold: NonNegativeInt | None = None
    stage3_model_persistence_threshold: NonNegativeInt | None = None
    stage3_max_live_parameters: NonNegativeInt | None = None
    stage3_max_reuse_distance: NonNegativeInt | None = None
    stage3_use_all_reduce_for_fetch_params: bool | None = None
    stage3_allgather_sequential: bool | None = None
    stage3_gather_16bit_weights_on_model_save: bool | None = None


class _DataTypes(Section):
    grad_accum_dtype: Literal["fp32", "bf16"] | None = None


class DeepSpeedKeys(Section):
    gradient_clipping: NonNegativeFloat | None = None
    communication_data_type: Literal["fp32", "bf16", "fp16"] | None = None
    data_types: _DataTypes | None = None
    steps_per_print: PositiveInt | None = None
    wall_clock_breakdown: bool | None = None
    zero_optimization: _Zero | None = None


def _auto_as_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _auto_as_none(item) for key, item in value.items()}
    return None if value == "auto" else value


def given_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The section in DeepSpeed's types. A key that is `null` or `auto` is left to the generated config."""
    return DeepSpeedKeys.model_validate(_auto_as_none(values)).model_dump(exclude_none=True)


def zero_settings(values: dict[str, Any]) -> dict[str, Any]:
    return given_settings(values).get("zero_optimization", {})


def _check_keys(values: dict[str, Any]) -> dict[str, Any]:
    for key in values.keys() & _DEEPSPEED_KEYS_WE_SET.keys():
        raise ValueError(f"`{key}` cannot be set here. Use `training.{_DEEPSPEED_KEYS_WE_SET[key]}`.")
    zero = values.get("zero_optimization", {})
    if not isinstance(zero, dict) or zero.get("stage", 3) != 3:
        raise ValueError("`zero_optimization` must be a section, and its `stage` can only be 3.")
    for key in (key for key in zero if str(key).startswith(("zero_quantized_", "zeropp_"))):
        raise ValueError(f"`{key}` is not supported, as quantised training is not tested here. Remove it.")
    given_settings(values)
    return values


DeepSpeedSettings = Annotated[dict[str, Any], BeforeValidator(with_numbers), AfterValidator(_check_keys)]
