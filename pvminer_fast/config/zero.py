"""The `deepspeed` section, which is merged over the ZeRO-3 config that we generate."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from pvminer_fast.config.schema import with_numbers

# The keys that change the trained weights by more than rounding: they clip, or lower the precision.
DEEPSPEED_RESULT_KEYS = (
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


def _check_keys(values: dict[str, Any]) -> dict[str, Any]:
    for key in values.keys() & _DEEPSPEED_KEYS_WE_SET.keys():
        raise ValueError(f"`{key}` cannot be set here. Use `training.{_DEEPSPEED_KEYS_WE_SET[key]}`.")
    zero = values.get("zero_optimization", {})
    if not isinstance(zero, dict) or zero.get("stage", 3) != 3:
        raise ValueError("`zero_optimization` must be a section, and its `stage` can only be 3.")
    return values


DeepSpeedSettings = Annotated[dict[str, Any], BeforeValidator(with_numbers), AfterValidator(_check_keys)]
