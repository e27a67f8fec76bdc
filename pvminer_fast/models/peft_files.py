"""What a PEFT adapter's folder says, read without torch: its options, its targets and its weights' names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pvminer_fast.config import DEFAULT_ALPHA, DEFAULT_RANK, LoraConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.shapes import ModelShape

ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
MERGE_IT = "Merge it with PEFT and use that."
# These stay with an adapter that is trained further.
KEPT_OPTIONS = (
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
    "ensure_weight_tying", "revision",
)  # fmt: skip
_HONOURED = ("r", "lora_alpha", "use_rslora", "base_model_name_or_path", *KEPT_OPTIONS)
_WITHOUT_EFFECT = (
    "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size",
    "eva_config", "runtime_config",
)  # fmt: skip
_ONE_OF = {
    "peft_type": ("lora",),
    "task_type": ("causal_lm", "none"),
    "bias": ("none",),
    # Other ways to start also change the base's weights.
    "init_lora_weights": ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica"),
}
_EMBEDDINGS = ("embed_tokens", "lm_head")
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.weight$")  # PEFT may write them beside the one it uses


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """From the header of a safetensors file, which is checked against the file's length."""
    try:
        with safe_open(path, "numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise UserError(f"model: {path} is missing. Copy or save the model again.") from None
    except SafetensorError:
        remedy = "If it is a Git LFS pointer, run `git lfs pull`; otherwise copy it again"
        raise UserError(f"model: {path} is not a whole safetensors file. {remedy}.") from None


def check_options(options: Mapping[str, Any]) -> None:
    """An option that we do not know must be off."""
    for key, value in options.items():
        known = key in _HONOURED or key in _WITHOUT_EFFECT
        if not (str(value).lower() in _ONE_OF[key] if key in _ONE_OF else known or not value):
            raise UserError(f"model: the adapter's `{key}` is not supported. {MERGE_IT}")
    for key, kinds in {"r": int, "lora_alpha": int | float, "target_modules": str | list}.items():
        if not isinstance(options.get(key), kinds) or not options[key]:
            raise UserError(f"model: the adapter's {ADAPTER_CONFIG} has no valid `{key}`. Save it again with PEFT.")


def rank_and_alpha(lora: LoraConfig | None, options: Mapping[str, Any] | None) -> tuple[int, float] | None:
    """Those of the adapter that is trained further, or else the config's. None trains every weight."""
    if options is None:
        return (lora.rank or DEFAULT_RANK, lora.alpha or DEFAULT_ALPHA) if lora else None
    if lora is None:
        raise UserError("lora: null contradicts `model`, which is an adapter. Merge it with `pvminer-fast export`.")
    for key, given, own in (("rank", lora.rank, options["r"]), ("alpha", lora.alpha, options["lora_alpha"])):
        if given not in (None, own):
            raise UserError(f"lora.{key} is {given:g}, but the adapter in `model` has {own:g}. Remove the key.")
    return options["r"], options["lora_alpha"]


def targets(options: Mapping[str, Any], shape: ModelShape) -> frozenset[tuple[int, str]]:
    """Each layer and projection that the options adapt, by PEFT's rule."""

    def named(rule: str | list[str] | None, path: str) -> bool:
        if isinstance(rule, str):
            return rule == "all-linear" or bool(re.fullmatch(rule, path))
        return any(f".{path}".endswith(f".{ending}") for ending in rule or ())

    chosen = options.get("layers_to_transform")
    layers = [chosen] if isinstance(chosen, int) else chosen or range(shape.layers)
    paths = {(layer, name): shape.whole_path(layer, name) for layer, name in shape.projections if layer in layers}
    wanted, unwanted = options["target_modules"], options.get("exclude_modules")
    return frozenset(key for key, path in paths.items() if named(wanted, path) and not named(unwanted, path))


def lora_names(shape: ModelShape, layer: int, projection: str) -> list[str]:
    return [f"{PREFIX}{shape.whole_path(layer, projection)}.lora_{side}.weight" for side in "AB"]


def is_embedding(name: str) -> bool:
    """Whether an adapter's tensor is a whole embedding or head, saved beside LoRA."""
    return _SPARE_COPY.sub(".weight", name).endswith(tuple(f".{module}.weight" for module in _EMBEDDINGS))


def check_weights(folder: Path, options: Mapping[str, Any], shape: ModelShape) -> None:
    """The file must hold LoRA for exactly the targets, and beside that at most whole embeddings."""
    wanted: dict[str, tuple[int, ...]] = {}
    for layer, name in targets(options, shape):
        (a, b), (inputs, outputs) = lora_names(shape, layer, name), shape.projections[layer, name]
        wanted |= {a: (options["r"], inputs), b: (outputs, options["r"])}
    found = tensor_shapes(folder / ADAPTER_WEIGHTS)
    if not shape.wrapped_in:
        wanted |= {name: (shape.vocabulary, shape.hidden) for name in found if is_embedding(name)}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise UserError(
                f"model: the adapter's weight {name} does not fit LoRA on this base model's text projections. "
                f"If the base is right: {MERGE_IT}"
            )


def embedding_settings(folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """How the adapter's own embeddings change the base's config."""
    check_options(options)
    rows = [size[0] for name, size in tensor_shapes(folder / ADAPTER_WEIGHTS).items() if is_embedding(name)]
    untied = rows and options.get("modules_to_save") and not options.get("ensure_weight_tying")
    return ({"vocab_size": max(rows)} if rows else {}) | ({"tie_word_embeddings": False} if untied else {})
