"""A tiny model of each family, with every trait that sets it apart, and its real chat template where TRL ships it."""

from copy import deepcopy

from tests.support.tiny import save_tiny_model, tiny_tokenizer, tokenizer_with

SLIDING = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = SLIDING | {"query_pre_attn_scalar": 5, "head_dim": 16}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5],
    "long_factor": [4.0, 9.0],
    "partial_rotary_factor": 0.5,
}
YARN = {"rope_type": "yarn", "factor": 512.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
MINISTRAL = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}, "tie_word_embeddings": False}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0}
GEMMA_4 = SLIDING | {"global_head_dim": 16, "final_logit_softcapping": 2.0, "use_bidirectional_attention": "vision"}
BORROWING = {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 8, "linear_value_head_dim": 6, "head_dim": 16,
}  # fmt: skip
FAMILIES = {
    "gemma2": ("gemma", GEMMA | CAPS),
    "gemma4": ("gemma4", GEMMA_4 | BORROWING | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8}),
    "gemma4_text": (
        "gemma4_v2",
        GEMMA_4
        | KEYS_AS_VALUES
        | EXPERTS
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma4_unified_text": ("gemma4_v10", GEMMA_4 | KEYS_AS_VALUES),
    "gpt_oss": (
        "gptoss",
        SLIDING
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "tie_word_embeddings": False},
    ),
    "qwen3_moe": ("qwen3", EXPERTS | {"num_experts_per_tok": 2}),
    "qwen3_5": ("qwen3_5_think", DELTA_NET),
    "qwen3_5_moe_text": (
        "qwen3_5_nothink",
        DELTA_NET
        | EXPERTS
        | {
            "layer_types": DELTA_NET["layer_types"][::-1],
            "num_experts_per_tok": 2,
            "shared_expert_intermediate_size": 16,
        },
    ),
    "gemma3_text": ("gemma3", GEMMA | {"layer_types": ["sliding_attention"] * 2}),
    "gemma3": ("gemma3", GEMMA),
    "granite": (None, MULTIPLIERS | {"logits_scaling": 1.5}),
    "ministral3": ("mistral_nemo", MINISTRAL),
    "mistral": ("mistral", {"sliding_window": 19}),
    "mistral3": ("mistral_nemo", MINISTRAL),
    "olmo3": ("olmo3_instruct", SLIDING | {"tie_word_embeddings": False}),
    "phi3": ("phi4_mini", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1000}),
    "qwen3": ("qwen3", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}


def save_family(root, family):
    if not (folder := root / f"family-{family}").exists():
        template, changes = FAMILIES[family]
        tokenizer = tokenizer_with(template) if template else tiny_tokenizer("qwen2")
        save_tiny_model(folder, family, tokenizer, pad_token_id=0, **deepcopy(changes))
    return folder
