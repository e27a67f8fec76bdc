"""The architectures that we run, each as a row of facts about transformers' code for it. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from pvminer_fast.errors import UserError

Group = tuple[str, ...]  # projections of a layer that read the same input
LOGIT_CAP = "final_logit_softcapping"


class Experts(NamedTuple):
    """The config's keys for how many a layer has, how many a token goes through, and their width."""

    total: str = "num_experts"
    active: str = "num_experts_per_tok"
    width: str = "moe_intermediate_size"
    biases: bool = False
    kept: int = 3  # how many values of that width backward keeps
    vectors: tuple[int, int] = (0, 0)  # further weights beside the router, as long as the hidden state and the total


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Names are those of modules, as `get_submodule` takes them."""

    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    norm: str = "model.norm"  # the last
    head: str = "lm_head"
    attention: str = "self_attn"
    attention_in: Group = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: Group = ("self_attn.o_proj",)
    recurrent: str = "linear_attn"  # a gated DeltaNet, in the layers whose type is `linear_attention`
    recurrent_in: Group = ()
    recurrent_out: Group = ()
    mlp: str = "mlp"
    mlp_in: Group = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: Group = ("mlp.down_proj",)
    experts: Experts | None = None  # they get no adapter
    unadapted: Group = ()  # other linear layers, which are not quantised either
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    activation_key: str = "hidden_act"  # in the config
    logit_divisor: str | None = None  # the config's key for what the logits are divided by
    attention_cap: str | None = None  # likewise, for a soft cap on attention's scores
    caps_logits: bool = False  # if its config has a `LOGIT_CAP`
    sinks: bool = False
    gated_queries: bool = False  # their projection is twice as wide
    norm_adds_one: bool = False  # to its weight
    norms: int = 2  # of the hidden state, in a layer
    qk_norm: Literal["head", "all heads"] | None = None  # what one norm of the queries or keys spans
    qkv_bias: bool = False  # whatever the config says
    plain_rope: bool = True  # over the whole head and in the model's precision, as Liger's is
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for keys that a config.json may lack
    keys: Mapping[str, Any] = field(default_factory=dict, hash=False)  # its own that set sizes, with their defaults

    @property
    def groups(self) -> tuple[Group, ...]:
        mixing = self.attention_in, self.attention_out, self.recurrent_in, self.recurrent_out
        return tuple(filter(None, (*mixing, self.mlp_in, self.mlp_out)))

    @property
    def projections(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def layers(self) -> str:
        return f"{self.decoder}.layers"


def _sizes(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, size: int, vocabulary: int) -> dict[str, Any]:
    return dict(zip(SIZE_KEYS, (layers, hidden, mlp, heads, kv_heads, size, vocabulary), strict=True))


SIZE_KEYS = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size",
)  # fmt: skip
_EVERY_SIXTH = {"tie_word_embeddings": True, "sliding_window_pattern": 6}
_GEMMA = Family(activation="gelu_pytorch_tanh", activation_key="hidden_activation", norms=4, caps_logits=True)
_GEMMA_4 = replace(
    _GEMMA,
    qk_norm="head",
    plain_rope=False,
    defaults=_sizes(30, 2304, 9216, 8, 4, 256, 262_144) | _EVERY_SIXTH | {"sliding_window": 1024},
    keys={
        "global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": False,
    },
)  # fmt: skip
_QWEN_3_5 = Family(
    recurrent_in=tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
    recurrent_out=("linear_attn.out_proj",),
    gated_queries=True,
    norm_adds_one=True,
    qk_norm="head",
    plain_rope=False,
    defaults=_sizes(32, 4096, 12288, 16, 4, 256, 248_320) | {"full_attention_interval": 4},
    keys={
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    },
)  # fmt: skip
FAMILIES = {
    "gemma2": replace(
        _GEMMA,
        norm_adds_one=True,
        attention_cap="attn_logit_softcapping",
        defaults=_sizes(26, 2304, 9216, 8, 4, 256, 256_000)
        | {"tie_word_embeddings": True, "sliding_window": 4096, "sliding_window_pattern": 2, LOGIT_CAP: 30.0},
        keys={"attn_logit_softcapping": 50.0},
    ),
    "gemma3_text": replace(
        _GEMMA,
        norm_adds_one=True,
        qk_norm="head",
        defaults=_sizes(26, 2304, 9216, 8, 4, 256, 262_208) | _EVERY_SIXTH | {"sliding_window": 4096},
    ),
    "gemma4_text": replace(
        _GEMMA_4,
        experts=Experts(active="top_k_experts", vectors=(4, 1)),
        unadapted=("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"),
        defaults={**_GEMMA_4.defaults, "sliding_window": 512},
        keys={
            **_GEMMA_4.keys, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
            "enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None,
        },
    ),
    "gemma4_unified_text": _GEMMA_4,
    "gpt_oss": Family(
        mlp_in=(),
        mlp_out=(),
        experts=Experts(width="intermediate_size", biases=True, kept=6),
        sinks=True,
        plain_rope=False,
        defaults=_sizes(36, 2880, 2880, 64, 8, 64, 201_088)
        | {"sliding_window": 128, "sliding_window_pattern": 2, "attention_bias": True},
        keys={"num_experts": 128, "num_experts_per_tok": 4, "intermediate_size": 2880},
    ),
    "granite": Family(logit_divisor="logits_scaling"),
    "llama": Family(),
    "ministral3": Family(defaults={"head_dim": 128, "num_key_value_heads": 8}),
    "mistral": Family(),
    "olmo3": Family(
        qk_norm="all heads", plain_rope=False, defaults={"sliding_window": 4096, "sliding_window_pattern": 4}
    ),
    "phi3": Family(attention_in=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",), plain_rope=False),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm="head"),
    "qwen3_moe": Family(
        mlp_in=(),
        mlp_out=(),
        experts=Experts(),
        qk_norm="head",
        defaults={"num_key_value_heads": 4, "use_sliding_window": False},
        keys={"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": replace(
        _QWEN_3_5,
        mlp_in=(),
        mlp_out=(),
        experts=Experts(vectors=(1, 0)),
        defaults={**_QWEN_3_5.defaults, **_sizes(40, 2048, 512, 16, 2, 256, 248_320)},
        keys={
            **_QWEN_3_5.keys, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    ),
    "smollm3": Family(defaults={"num_key_value_heads": 4, "tie_word_embeddings": True}),
}  # fmt: skip


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"model: the `{model_type}` architecture is not supported. Use one of: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
