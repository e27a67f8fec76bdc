"""The architectures that we run, each as a row of facts about transformers' code for it. No torch here."""

from dataclasses import dataclass

from pvminer_fast.errors import UserError

Group = tuple[str, ...]  # projections of a layer that read the same input


@dataclass(frozen=True)
class Family:
    """The defaults are Llama's. Names are those of modules, as `get_submodule` takes them."""

    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    norm: str = "model.norm"  # the last
    head: str = "lm_head"  # a plain product: nothing scales or caps the logits
    attention: str = "self_attn"
    attention_in: Group = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: Group = ("self_attn.o_proj",)
    mlp: str = "mlp"
    mlp_in: Group = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: Group = ("mlp.down_proj",)
    activation: str = "silu"
    norm_epsilon: str = "variance_epsilon"  # the attribute of its RMSNorm
    qkv_bias: bool = False  # whatever the config says
    qk_norm: bool = False

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.attention_in, self.attention_out, self.mlp_in, self.mlp_out

    @property
    def projections(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def layers(self) -> str:
        return f"{self.decoder}.layers"

    def path(self, layer: int, projection: str) -> str:
        return f"{self.layers}.{layer}.{projection}"


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(f"model: the `{model_type}` architecture is not supported. Use one of: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
