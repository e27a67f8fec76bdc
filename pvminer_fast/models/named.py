"""The sizes of the paper's four models and of a few others, for planning and timing without their files."""

from typing import Any

from pvminer_fast.models.shapes import ModelShape

MODELS = {
    "qwen2.5-1.5b": ModelShape(28, 1536, 8960, 12, 2, 128, 151_936, tied=True, qkv_bias=True, model_type="qwen2"),
    "llama-3.2-3b": ModelShape(28, 3072, 8192, 24, 8, 128, 128_256, tied=True, qkv_bias=False),
    "llama-3.1-8b": ModelShape(32, 4096, 14336, 32, 8, 128, 128_256, tied=False, qkv_bias=False),
    "llama-3.3-70b": ModelShape(80, 8192, 28672, 64, 8, 128, 128_256, tied=False, qkv_bias=False),
}

_GEMMA_3: dict[str, Any] = {
    "tied": True,
    "qkv_bias": False,
    "model_type": "gemma3_text",
    "window": 1024,
    "pattern": "sssssf",
}
_QWEN_3_5: dict[str, Any] = {
    "qkv_bias": False,
    "model_type": "qwen3_5_text",
    "wrapped_in": "qwen3_5",
    "pattern": "rrrf",
}
NAMED_MODELS = MODELS | {
    "medgemma-4b": ModelShape(34, 2560, 10240, 8, 4, 256, 262_208, wrapped_in="gemma3", **_GEMMA_3),
    "medgemma-27b": ModelShape(62, 5376, 21504, 32, 16, 128, 262_144, **_GEMMA_3),
    "phi-4": ModelShape(40, 5120, 17920, 40, 10, 128, 100_352, tied=False, qkv_bias=False, model_type="phi3"),
    "phi-4-mini": ModelShape(32, 3072, 8192, 24, 8, 128, 200_064, tied=True, qkv_bias=False, model_type="phi3"),
    "qwen3.5-9b": ModelShape(32, 4096, 12288, 16, 4, 256, 248_320, tied=False, **_QWEN_3_5),
    "gemma-4-31b": ModelShape(
        60, 5376, 21504, 32, 16, 256, 262_144, tied=True, qkv_bias=False, model_type="gemma4_text", wrapped_in="gemma4",
        window=1024, pattern="sssssf", logit_cap=30.0,
        changes={"attention_k_eq_v": True, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-20b": ModelShape(
        24, 2880, 2880, 64, 8, 64, 201_088, tied=False, qkv_bias=True, model_type="gpt_oss", window=128, pattern="sf",
        changes={"num_experts": 32},
    ),
}  # fmt: skip

HUB_NAMES = {
    "medgemma-4b": "google/medgemma-4b-it",
    "medgemma-27b": "google/medgemma-27b-text-it",
    "phi-4": "microsoft/phi-4",
    "phi-4-mini": "microsoft/Phi-4-mini-instruct",
    "qwen3.5-9b": "Qwen/Qwen3.5-9B",
    "gemma-4-31b": "google/gemma-4-31B-it",
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",
}
