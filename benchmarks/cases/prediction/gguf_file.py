"""A model in llama.cpp's format, with the same weights in the same precision."""

from pathlib import Path
from typing import Any

import gguf
import torch

from pvminer_fast.models.shapes import ModelShape

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}


def write_gguf(model: Any, path: Path) -> None:
    shape = ModelShape.from_config(model.config.to_dict())
    architecture = _ARCHITECTURES[shape.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(model.config.max_position_embeddings)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    writer.add_rope_freq_base(model.config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")  # only ids go in and out, but the server spells every token
    writer.add_token_list([f"t{token}" for token in range(shape.vocabulary)])
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(architecture, shape.layers)
    for name, weight in model.named_parameters():
        weight = weight.detach().cpu()
        if shape.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its Llama rotates neighbouring features, where transformers' rotates the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert known_as, name
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            writer.add_tensor(known_as, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(known_as, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
