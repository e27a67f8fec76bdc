"""The sizes of a decoder, and those of the paper's four models and a few others. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import FAMILIES, Family, family_of
from pvminer_fast.models.multimodal import DECODER, MARK, text_settings

_REQUIRED_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    qkv_bias: bool
    model_type: str = "llama"
    wrapped_in: str | None = None  # the type of the multimodal model that this is the text side of
    window: int | None = None
    sliding_layers: int = 0  # that have the window

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the dict of a transformers `config.json`."""
        config = text_settings(config)
        config = {**FAMILIES.get(str(config.get("model_type")), Family()).defaults, **config}
        for key in (*_REQUIRED_KEYS, *filter(config.get, ("num_key_value_heads", "head_dim"))):
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise UserError(f"The model's config.json needs a positive `{key}`. Give a decoder's.")
        family = family_of(config.get("model_type"))
        heads, sliding = config["num_attention_heads"], _sliding_layers(config)
        return cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            vocabulary=config["vocab_size"],
            tied=bool(config.get("tie_word_embeddings", False)),
            qkv_bias=family.qkv_bias or bool(config.get("attention_bias", False)),
            model_type=config["model_type"],
            wrapped_in=config.get(MARK),
            window=config["sliding_window"] if sliding else None,
            sliding_layers=sliding,
        )

    def to_config(self) -> dict[str, Any]:
        """Keyword arguments for transformers' `AutoConfig.for_model`, of the text model."""
        full = self.layers - self.sliding_layers
        kinds = ["sliding_attention"] * self.sliding_layers + ["full_attention"] * full
        return ({"sliding_window": self.window, "layer_types": kinds} if self.window else {}) | {
            "model_type": self.model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 32_768,
        }

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @cached_property
    def projections(self) -> tuple[tuple[int, int], ...]:
        """(inputs, outputs) of each of the family's projections. One that stands for several has all their outputs."""
        hidden, query, kv, mlp = self.hidden, self.query_width, self.kv_width, self.mlp
        sizes = (hidden, [query, kv, kv]), (query, [hidden]), (hidden, [mlp, mlp]), (mlp, [hidden])
        return tuple(
            (inputs, width)
            for group, (inputs, outputs) in zip(self.family.groups, sizes, strict=True)
            for width in (outputs if len(group) > 1 else [sum(outputs)])
        )

    def path(self, layer: int, projection: str) -> str:
        """In the model that we load."""
        return f"{self.family.layers}.{layer}.{projection}"

    def whole_path(self, layer: int, projection: str) -> str:
        """In the model that PEFT adapts."""
        return f"{DECODER}.layers.{layer}.{projection}" if self.wrapped_in else self.path(layer, projection)

    @cached_property
    def projection_parameters(self) -> int:
        """The weights of one layer that take part in matrix products."""
        return sum(inputs * outputs for inputs, outputs in self.projections)

    @cached_property
    def layer_parameters(self) -> int:
        biases = self.query_width + 2 * self.kv_width if self.qkv_bias else 0
        qk_norms = {None: 0, "head": 2 * self.head_size, "all heads": self.query_width + self.kv_width}
        return self.projection_parameters + biases + self.family.norms * self.hidden + qk_norms[self.family.qk_norm]

    @property
    def head_parameters(self) -> int:
        """The head's weight; the embedding is as large."""
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.head_parameters + self.hidden

    def lora_parameters(self, rank: int) -> int:
        """Of adapters on every projection of every layer."""
        return self.layers * rank * sum(inputs + outputs for inputs, outputs in self.projections)


def _sliding_layers(config: Mapping[str, Any]) -> int:
    layers = config["num_hidden_layers"]
    if not isinstance(config.get("sliding_window"), int) or config.get("use_sliding_window") is False:
        return 0
    if kinds := config.get("layer_types"):
        return kinds.count("sliding_attention")
    if pattern := config.get("sliding_window_pattern"):
        return layers - layers // pattern
    return max(0, layers - config.get("max_window_layers", 0))


MODELS = {
    "qwen2.5-1.5b": ModelShape(28, 1536, 8960, 12, 2, 128, 151_936, tied=True, qkv_bias=True, model_type="qwen2"),
    "llama-3.2-3b": ModelShape(28, 3072, 8192, 24, 8, 128, 128_256, tied=True, qkv_bias=False),
    "llama-3.1-8b": ModelShape(32, 4096, 14336, 32, 8, 128, 128_256, tied=False, qkv_bias=False),
    "llama-3.3-70b": ModelShape(80, 8192, 28672, 64, 8, 128, 128_256, tied=False, qkv_bias=False),
}

_GEMMA_3: dict[str, Any] = {"tied": True, "qkv_bias": False, "model_type": "gemma3_text", "window": 1024}
NAMED_MODELS = MODELS | {
    "medgemma-4b": ModelShape(34, 2560, 10240, 8, 4, 256, 262_208, wrapped_in="gemma3", sliding_layers=29, **_GEMMA_3),
    "medgemma-27b": ModelShape(62, 5376, 21504, 32, 16, 128, 262_144, sliding_layers=52, **_GEMMA_3),
    "phi-4": ModelShape(40, 5120, 17920, 40, 10, 128, 100_352, tied=False, qkv_bias=False, model_type="phi3"),
    "phi-4-mini": ModelShape(32, 3072, 8192, 24, 8, 128, 200_064, tied=True, qkv_bias=False, model_type="phi3"),
}

HUB_NAMES = {
    "medgemma-4b": "google/medgemma-4b-it",
    "medgemma-27b": "google/medgemma-27b-text-it",
    "phi-4": "microsoft/phi-4",
    "phi-4-mini": "microsoft/Phi-4-mini-instruct",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",
}
