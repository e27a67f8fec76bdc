"""The one judge of which models and adapters are supported. Every command asks it. Nothing here imports torch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import Family, family_of
from pvminer_fast.models.multimodal import text_settings
from pvminer_fast.models.peft_files import check_weights, tensor_shapes
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import WEIGHTS, ModelSource, is_mxfp4, is_nf4, read_json

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def _refuse(features: Mapping[str, object]) -> None:
    for feature, present in features.items():
        if present:
            raise UserError(f"model: it uses {feature}, which is not supported. Use another model.")


def check_tree(settings: Mapping[str, Any]) -> Family:
    """Refuse a `config.json` whose model would compute something else on a tree than on separate sequences."""
    settings = text_settings(settings)
    family = family_of(settings.get("model_type"))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    ropes = [
        rope,
        *(each for each in rope.values() if isinstance(each, dict)),
    ]  # it may have one for each kind of layer
    kinds = [each.get("rope_type", each.get("type")) for each in ropes]
    _refuse(
        {
            "RoPE that changes with the batch's length": "dynamic" in kinds or "longrope" in kinds[1:],
            "attention that is not causal": settings.get("is_causal") is False
            or settings.get("use_bidirectional_attention") in (True, "all"),
        }
    )
    return family


def check_settings(settings: Mapping[str, Any]) -> ModelShape:
    """Also refuse what the fused blocks, and merging an adapter, cannot do."""
    family, text = check_tree(settings), text_settings(settings)
    activation, quantization = text.get(family.activation_key, family.activation), text.get("quantization_config")
    _refuse(
        {
            f"the `{activation}` activation": activation != family.activation,
            "`mlp_bias`": text.get("mlp_bias"),
            "`mlp_only_layers`": text.get("mlp_only_layers"),
            "`decoder_sparse_step`": text.get("decoder_sparse_step", 1) != 1,
            "quantised weights other than bitsandbytes' NF4 and gpt-oss's MXFP4": quantization
            and not (is_nf4(quantization) or is_mxfp4(text)),
        }
    )
    return ModelShape.from_config(settings)


def check_nf4(shape: ModelShape) -> None:
    if shape.expert_parameters:
        raise UserError("model: bitsandbytes cannot keep experts in NF4. Use 16-bit weights, without `quantize`.")


def check_supported(source: ModelSource) -> ModelShape:
    """No weights are loaded or downloaded, but those that are there must be whole."""
    shape = check_settings(source.settings)
    if source.in_nf4:
        check_nf4(shape)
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
    files = {source.base / name: tensor_shapes(source.base / name) for name in names}
    _check_size(source, sum(math.prod(shape) for shapes in files.values() for shape in shapes.values()))
    return {path: list(shapes) for path, shapes in files.items()}


def _check_size(source: ModelSource, stored: int) -> None:
    """Loading names any missing weight, but only after filling it in, for which there may be no memory."""
    settings = source.settings
    wanted = ModelShape.from_config(settings).parameters
    per_number = 2 if settings.get("quantization_config") else 1  # a byte holds two 4-bit weights
    if 2 * per_number * stored < wanted:
        raise UserError(
            f"model: the config.json of {source.base_name} describes {wanted:,} parameters, and its weight files "
            f"hold {stored:,} numbers. Copy the config and the weights of one model into the folder."
        )
