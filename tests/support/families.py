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
FAMILIES = {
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
