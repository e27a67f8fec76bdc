"""The text side of a checkpoint that also reads images. Nothing here imports torch.

We load only its language model, under the names that a text model has. Files and adapters keep the whole model's names.
"""

import re
from collections.abc import Mapping
from typing import Any

from pvminer_fast.models.families import LOGIT_CAP

# For each, the text model's type and whether its embedding is tied, where the config does not say.
WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}
_OVERRULED = {"gemma3": {LOGIT_CAP: None}}  # settings of the text side that the whole model never applies
MARK = "wrapped_in"  # in the text model's config: the type of the whole
DECODER = "model.language_model"  # in the whole model
# From the two ways in which files name the weights, to the text model's names.
RENAMES = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}


def text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json`, or its text side."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in WRAPPERS:
        return dict(settings)
    text_type, tied = WRAPPERS[kind]
    return {
        "model_type": text_type,
        **(settings.get("text_config") or {}),
        "tie_word_embeddings": settings.get("tie_word_embeddings", tied),
        "quantization_config": settings.get("quantization_config"),
        **_wrapped_in(kind),
    }


def _wrapped_in(kind: str) -> dict[str, Any]:
    return {MARK: kind, **_OVERRULED.get(kind, {})}


def text_config(config: Any) -> Any:
    """The same for a transformers config."""
    if config.model_type not in WRAPPERS:
        return config
    text = config.text_config
    for key in ("tie_word_embeddings", "eos_token_id", "quantization_config"):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, value)
    if skipped := getattr(text, "quantization_config", {}).get("llm_int8_skip_modules"):
        skipped[:] = map(text_name, skipped)
    text.update(_wrapped_in(config.model_type))
    return text


def text_name(stored: str) -> str:
    """Of a tensor in a file. Any other than a wrapped language model's keeps its name."""
    for pattern, replacement in RENAMES.items():
        stored = re.sub(pattern, replacement, stored)
    return stored
