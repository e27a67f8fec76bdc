"""The sizes of a decoder. Nothing here imports torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from typing import Any, Self

from pvminer_fast.errors import UserError
from pvminer_fast.models.families import FAMILIES, LOGIT_CAP, SIZE_KEYS, Family, family_of
from pvminer_fast.models.layer_shapes import FULL, RECURRENT, SLIDING, LayerShape, layer_shapes
from pvminer_fast.models.multimodal import DECODER, MARK, text_settings

_OPTIONAL_KEYS = ("num_key_value_heads", "head_dim")
_LETTERS = {FULL: "f", SLIDING: "s", RECURRENT: "r"}
_OF_FULL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


@dataclass(frozen=True)
class ModelShape:
    """Where layers differ, a width or a count of one layer is the mean over them, and `stack` has each one's."""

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
    pattern: str = "f"  # a letter for each layer's type, repeated: full, sliding or recurrent
    logit_cap: float | None = None
    changes: Mapping[str, Any] = field(default_factory=dict, hash=False)  # to the defaults of the family's own keys

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the dict of a transformers `config.json`."""
        config = text_settings(config)
        config = {**FAMILIES.get(str(config.get("model_type")), Family()).defaults, **config}
        for key in SIZE_KEYS:
            if (config.get(key) or key not in _OPTIONAL_KEYS) and not (
                isinstance(config.get(key), int) and config[key] > 0
            ):
                raise UserError(f"The model's config.json needs a positive `{key}`. Give a decoder's.")
        family, heads, letters = family_of(config.get("model_type")), config["num_attention_heads"], _letters(config)
        config |= _renamed(config, letters)
        period = next(size for size in range(1, len(letters) + 1) if letters[size:] == letters[: len(letters) - size])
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
            window=config["sliding_window"] if "s" in letters else None,
            pattern=letters[:period],
            logit_cap=config.get(LOGIT_CAP) if family.caps_logits else None,
            changes={key: config[key] for key, usual in family.keys.items() if config.get(key, usual) != usual},
        )

    def to_config(self) -> dict[str, Any]:
        """Keyword arguments for transformers' `AutoConfig.for_model`, of the text model."""
        sizes = self.layers, self.hidden, self.mlp, self.heads, self.kv_heads, self.head_size, self.vocabulary
        optional = {
            "sliding_window": self.window,
            "layer_types": self.pattern != "f" and self.layer_types,
            LOGIT_CAP: self.logit_cap,
        }
        return {
            "model_type": self.model_type,
            **self.changes,
            **dict(zip(SIZE_KEYS, sizes, strict=True)),
            **{key: value for key, value in optional.items() if value},
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 32_768,
        }

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def own(self) -> dict[str, Any]:
        """The values of the family's own keys."""
        return {**self.family.keys, **self.changes}

    @property
    def layer_types(self) -> list[str]:
        names = {letter: name for name, letter in _LETTERS.items()}
        return [names[letter] for letter in islice(cycle(self.pattern), self.layers)]

    @cached_property
    def stack(self) -> tuple[LayerShape, ...]:
        return tuple(layer_shapes(self))

    def mean(self, size: Callable[[LayerShape], float]) -> float:
        return sum(map(size, self.stack)) / self.layers

    @cached_property
    def projections(self) -> dict[tuple[int, str], tuple[int, int]]:
        """By layer and name, the inputs and outputs of each projection that LoRA can adapt."""
        return {
            (index, name): sizes for index, layer in enumerate(self.stack) for name, sizes in layer.projections.items()
        }

    def path(self, layer: int, projection: str) -> str:
        """In the model that we load."""
        return f"{self.family.layers}.{layer}.{projection}"

    def whole_path(self, layer: int, projection: str) -> str:
        """In the model that PEFT adapts."""
        return f"{DECODER}.layers.{layer}.{projection}" if self.wrapped_in else self.path(layer, projection)

    @cached_property
    def query_width(self) -> float:
        return self.mean(lambda layer: layer.query_width)

    @cached_property
    def widest_query(self) -> int:
        return max(layer.query_width for layer in self.stack)

    @cached_property
    def kv_width(self) -> float:
        return self.mean(lambda layer: layer.shared_width / 2 if layer.attention else 0)

    @cached_property
    def shared_width(self) -> float:
        return self.mean(lambda layer: layer.shared_width)

    @cached_property
    def mlp_width(self) -> float:
        return self.mean(lambda layer: layer.mlp)

    @cached_property
    def widest_mlp(self) -> int:
        return max(layer.mlp for layer in self.stack)

    @cached_property
    def layer_input(self) -> int:
        """The width of the embedding that each layer has of its own."""
        return self.own.get("hidden_size_per_layer_input") or 0

    @cached_property
    def other_width(self) -> float:
        return self.mean(lambda layer: layer.other_width)

    @cached_property
    def trained_width(self) -> float:
        return self.mean(lambda layer: layer.trained_width)

    @cached_property
    def routed_width(self) -> float:
        return self.mean(lambda layer: layer.routed_width)

    @cached_property
    def expert_parameters(self) -> float:
        return self.mean(lambda layer: layer.experts)

    @cached_property
    def replayable(self) -> bool:
        """From a CUDA graph. Routing to experts may wait for the device, and the recurrence's steps follow the tree."""
        return not any(layer.experts or layer.recurrence for layer in self.stack)

    @cached_property
    def projection_parameters(self) -> float:
        return sum(inputs * outputs for inputs, outputs in self.projections.values()) / self.layers

    @cached_property
    def layer_parameters(self) -> int:
        return round(self.projection_parameters + self.mean(lambda layer: layer.experts + layer.others))

    @property
    def head_parameters(self) -> int:
        """The head's weight; the embedding is as large."""
        return self.vocabulary * self.hidden

    @cached_property
    def parameters(self) -> int:
        width, rows = self.layer_input, self.own.get("vocab_size_per_layer_input", 0)
        embeddings = (1 if self.tied else 2) * self.head_parameters + width * (self.layers * (rows + self.hidden) + 1)
        projections = sum(inputs * outputs for inputs, outputs in self.projections.values())
        return projections + sum(layer.experts + layer.others for layer in self.stack) + embeddings + self.hidden

    @cached_property
    def _lora_width(self) -> int:
        return sum(map(sum, self.projections.values()))

    def lora_parameters(self, rank: int) -> int:
        """Of adapters on every projection of every layer."""
        return rank * self._lora_width


def _letters(config: Mapping[str, Any]) -> str:
    """Of each layer's type."""
    layers, kinds = config["num_hidden_layers"], config.get("layer_types")
    slides = isinstance(config.get("sliding_window"), int) and config.get("use_sliding_window") is not False
    if kinds:
        if not isinstance(kinds, list) or len(kinds) != layers or not set(map(str, kinds)) <= _LETTERS.keys():
            raise UserError(f"model: its `layer_types` must give each layer one of: {', '.join(_LETTERS)}.")
        letters = "".join(_LETTERS[kind] for kind in kinds)
    elif period := config.get("full_attention_interval") or config.get("sliding_window_pattern"):
        other = "r" if "full_attention_interval" in config else "s"
        letters = "".join(other if number % period else "f" for number in range(1, layers + 1))
    else:
        letters = ("f" * config.get("max_window_layers", 0)).ljust(layers, "s")[:layers]
    if "global_head_dim" in family_of(config["model_type"]).keys:  # transformers insists on it there
        letters = letters[:-1] + "f"
    return letters if slides else letters.replace("s", "f")


def _renamed(config: Mapping[str, Any], letters: str) -> dict[str, Any]:
    """The values that transformers writes under other keys than it reads."""
    found = {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}
    if (by_layer := config.get("per_layer_config")) is None:
        return found if config.get("attention_k_eq_v") else found | {"num_global_key_value_heads": None}
    given, own = (
        {int(index): values for index, values in by_layer.items() if values},
        family_of(config["model_type"]).keys,
    )
    first: dict[str, Any] = next(iter(given.values()), {})
    alike = {index: first for index, letter in enumerate(letters) if letter == "f" and first}
    if given != alike or not {_OF_FULL_LAYERS.get(key) for key in first} <= own.keys():
        raise UserError(
            "model: it uses `per_layer_config` for more than Gemma 4's full layers, which is not supported."
        )
    return found | {
        "global_head_dim": first.get("head_dim", config.get("head_dim")),
        "num_global_key_value_heads": first.get("num_key_value_heads"),
    }
