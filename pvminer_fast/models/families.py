"""The architectures that we run, each as a row of facts about transformers' code for it. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pvminer_fast.errors import UserError

Group = tuple[str, ...]  # projections of a layer that read the same input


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
    mlp: str = "mlp"
    mlp_in: Group = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: Group = ("mlp.down_proj",)
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    activation_key: str = "hidden_act"  # in the config
    logit_divisor: str | None = None  # the config's key for what the logits are divided by
    norm_epsilon: str = "variance_epsilon"  # the attribute of its RMSNorm
    norm_adds_one: bool = False  # to its weight
    norms: int = 2  # of the hidden state, in a layer
    qk_norm: Literal["head", "all heads"] | None = None  # what one norm of the queries or keys spans
    qkv_bias: bool = False  # whatever the config says
    plain_rope: bool = True  # over the whole head and in the model's precision, as Liger's is
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for keys that a config.json may lack

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.attention_in, self.attention_out, self.mlp_in, self.mlp_out

    @property
    def projections(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def layers(self) -> str:
        return f"{self.decoder}.layers"


_GEMMA_3 = {
    "num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208, "tie_word_embeddings": True,
    "sliding_window": 4096, "sliding_window_pattern": 6,
}  # fmt: skip
FAMILIES = {
    "gemma3_text": Family(
        activation="gelu_pytorch_tanh",
        activation_key="hidden_activation",
        norm_epsilon="eps",
        norm_adds_one=True,
        norms=4,
        qk_norm="head",
        defaults=_GEMMA_3,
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
    "smollm3": Family(defaults={"num_key_value_heads": 4, "tie_word_embeddings": True}),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"model: the `{model_type}` architecture is not supported. Use one of: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
