"""The sizes of a decoder, and the paper's four models. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import Family, family_of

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

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the dict of a transformers `config.json`."""
        for key in (*_REQUIRED_KEYS, *filter(config.get, ("num_key_value_heads", "head_dim"))):
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise UserError(f"The model's config.json needs a positive `{key}`. Give a decoder's.")
        family = family_of(config.get("model_type"))
        heads = config["num_attention_heads"]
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
        )

    def to_config(self) -> dict[str, Any]:
        """Keyword arguments for transformers' `AutoConfig.for_model`."""
        return {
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

    @property
    def projections(self) -> tuple[tuple[int, int], ...]:
        """(inputs, outputs) of a layer's q, k, v, o, gate, up and down."""
        hidden, query, kv, mlp = self.hidden, self.query_width, self.kv_width, self.mlp
        return (hidden, query), (hidden, kv), (hidden, kv), (query, hidden), (hidden, mlp), (hidden, mlp), (mlp, hidden)

    @property
    def projection_parameters(self) -> int:
        """The weights of one layer that take part in matrix products."""
        return sum(inputs * outputs for inputs, outputs in self.projections)

    @property
    def layer_parameters(self) -> int:
        biases = self.query_width + 2 * self.kv_width if self.qkv_bias else 0
        return self.projection_parameters + biases + 2 * self.hidden + 2 * self.head_size * self.family.qk_norm

    @property
    def head_parameters(self) -> int:
        """The head's weight; the embedding is as large."""
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.head_parameters + self.hidden

    def lora_parameters(self, rank: int) -> int:
        """Of adapters on all seven projections of every layer."""
        return self.layers * rank * sum(inputs + outputs for inputs, outputs in self.projections)


MODELS = {
    "qwen2.5-1.5b": ModelShape(28, 1536, 8960, 12, 2, 128, 151_936, tied=True, qkv_bias=True, model_type="qwen2"),
    "llama-3.2-3b": ModelShape(28, 3072, 8192, 24, 8, 128, 128_256, tied=True, qkv_bias=False),
    "llama-3.1-8b": ModelShape(32, 4096, 14336, 32, 8, 128, 128_256, tied=False, qkv_bias=False),
    "llama-3.3-70b": ModelShape(80, 8192, 28672, 64, 8, 128, 128_256, tied=False, qkv_bias=False),
}

HUB_NAMES = {
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",
}
