"""The one judge of which models and adapters are supported. Every command asks it. Nothing here imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import Family, family_of
from pvminer_fast.models.peft_files import check_weights, tensor_shapes
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import WEIGHTS, ModelSource, read_json

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def _refuse(features: Mapping[str, object]) -> None:
    for feature, present in features.items():
        if present:
            raise UserError(f"model: it uses {feature}, which is not supported. Use another model.")


def check_tree(settings: Mapping[str, Any]) -> Family:
    """Refuse a `config.json` whose model would compute something else on a tree than on separate sequences."""
    family = family_of(settings.get("model_type"))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    _refuse(
        {
            "RoPE that changes with the batch's length": rope.get("rope_type", rope.get("type"))
            in ("dynamic", "longrope"),
            "attention that is not causal": settings.get("is_causal") is False,
        }
    )
    return family


def check_settings(settings: Mapping[str, Any]) -> ModelShape:
    """Also refuse what the fused blocks, and merging an adapter, cannot do."""
    family = check_tree(settings)
    activation = settings.get("hidden_act", family.activation)
    _refuse(
        {
            f"the `{activation}` activation": activation != family.activation,
            "`mlp_bias`": settings.get("mlp_bias"),
            "quantised weights": settings.get("quantization_config"),
        }
    )
    return ModelShape.from_config(settings)


def check_supported(source: ModelSource) -> ModelShape:
    """No weights are loaded or downloaded, but those that are there must be whole."""
    shape = check_settings(source.settings)
    if source.adapter:
        check_weights(source.adapter, source.adapter_config or {}, shape)
    if source.base_name == str(source.base) and any(
        any(source.base.glob(kind)) for kind in (WEIGHTS, "*.bin", "*.gguf")
    ):
        weight_files(source)
    return shape


def weight_files(source: ModelSource) -> dict[Path, list[str]]:
    """The base's files that transformers would load, downloaded if need be, and the tensors in each."""
    source.fetch_weights()
    single = (source.base / SINGLE_FILE).exists()
    names = [SINGLE_FILE] if single else sorted(set(read_json(source.base / INDEX_FILE).get("weight_map", {}).values()))
    return {source.base / name: list(tensor_shapes(source.base / name)) for name in names}
