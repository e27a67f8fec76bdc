"""Each family's sizes, as `plan` reads them without transformers, against the models that transformers builds."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pvminer_fast.models.named import NAMED_MODELS
from pvminer_fast.models.shapes import ModelShape
from tests.support.families import KEYS_AS_VALUES


def heads(count, key_heads, size=None):
    return {"num_attention_heads": count, "num_key_value_heads": key_heads} | ({"head_dim": size} if size else {})


LARGE_GEMMA_4 = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
# Published configs, as far as sizes go. Gemma 3's leave out whatever transformers' defaults give.
REAL = {
    "medgemma-4b": ("gemma3_text", 34, 2560, 10240, {"sliding_window": 1024}),
    "medgemma-27b": (
        "gemma3_text",
        62,
        5376,
        21504,
        heads(32, 16, 128) | {"sliding_window": 1024, "vocab_size": 262_144},
    ),
    "phi-4": ("phi3", 40, 5120, 17920, heads(40, 10) | {"vocab_size": 100_352}),
    "phi-4-mini": ("phi3", 32, 3072, 8192, heads(24, 8) | {"vocab_size": 200_064, "tie_word_embeddings": True}),
    "smollm3-3b": ("smollm3", 36, 2048, 11008, {"num_attention_heads": 16, "vocab_size": 128_256}),
    "olmo-3-7b": ("olmo3", 32, 4096, 11008, heads(32, 32) | {"vocab_size": 100_278}),
    "granite-3.3-8b": ("granite", 40, 4096, 12800, heads(32, 8) | {"vocab_size": 49_159, "tie_word_embeddings": True}),
    "ministral-3-8b": ("ministral3", 34, 4096, 14336, {"num_attention_heads": 32, "vocab_size": 131_072}),
    "gemma-2-9b": ("gemma2", 42, 3584, 14336, heads(16, 8)),
    "gemma-4-e2b": (
        "gemma4_text",
        35,
        1536,
        6144,
        heads(8, 1)
        | {
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
        },
    ),
    "gemma-4-12b": ("gemma4_unified_text", 48, 3840, 15360, heads(16, 8) | KEYS_AS_VALUES),
    "gemma-4-26b": (
        "gemma4_text",
        30,
        2816,
        2112,
        heads(16, 8)
        | LARGE_GEMMA_4
        | {
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "num_global_key_value_heads": 2,
        },
    ),
    "gemma-4-31b": ("gemma4_text", 60, 5376, 21504, heads(32, 16) | LARGE_GEMMA_4),
    "qwen3.5-2b": (
        "qwen3_5_text",
        24,
        2048,
        6144,
        heads(8, 2) | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    ),
    "qwen3.5-9b": ("qwen3_5_text", 32, 4096, 12288, {}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", 40, 2048, 512, {}),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 6144, heads(32, 4, 128) | {"vocab_size": 151_936, "num_experts": 128}),
    "gpt-oss-20b": ("gpt_oss", 24, 2880, 2880, {"num_local_experts": 32}),
    "gpt-oss-120b": ("gpt_oss", 36, 2880, 2880, {}),
}


@pytest.mark.parametrize("name", REAL)
def test_sizes_read_without_transformers_are_those_that_it_builds(name):
    kind, layers, hidden, mlp, more = REAL[name]
    settings = {"model_type": kind, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp} | more
    shape, config = ModelShape.from_config(settings), AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        assert shape.parameters == model.num_parameters() and shape == ModelShape.from_config(config.to_dict())
    assert shape.projections == {
        (index, name): (module.in_features, module.out_features)
        for index, layer in enumerate(model.model.layers)
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear) and not re.search("router|per_layer|shared_expert", name)
    }
    assert ModelShape.from_config(AutoConfig.for_model(**shape.to_config()).to_dict()) == shape
    assert replace(NAMED_MODELS.get(name, shape), wrapped_in=None) == shape
