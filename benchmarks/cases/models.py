"""Real architectures with seeded random weights, the same on both sides of a comparison."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.cases.words import word_tokenizer
from benchmarks.harness.device import DEVICE
from pvminer_fast.models import nf4
from pvminer_fast.models.families import FAMILIES
from pvminer_fast.models.peft_files import lora_names
from pvminer_fast.models.shapes import ModelShape

LORA_RANK, LORA_ALPHA = 16, 32
# A small step and a small beta keep every pair's gradient alive for the whole run, as it is in real training.
LEARNING_RATE, DPO_BETA = 1e-6, 0.1
TARGET_MODULES = sorted({name.rpartition(".")[2] for family in FAMILIES.values() for name in family.projections})


def seeded_normal(name: str, size: tuple[int, ...], dtype: torch.dtype, std: float = 0.02) -> torch.Tensor:
    generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(size, device=DEVICE, dtype=dtype).normal_(std=std, generator=generator)


def transformers_config(shape: ModelShape) -> Any:
    return AutoConfig.for_model(**shape.to_config(), bos_token_id=0, eos_token_id=0, pad_token_id=None, use_cache=False)


@torch.no_grad()
def seed_weights(model: Any, gathered: Callable[[torch.Tensor], Any] = nullcontext) -> Any:
    """Each matrix depends on its name alone, not on the order in which a library happens to draw them."""
    for name, weight in model.named_parameters():
        with gathered(weight):
            if weight.ndim > 1 or name.endswith("A_log"):  # the other vectors start as constants
                weight.copy_(seeded_normal(name, weight.shape, weight.dtype))
    return model


def seeded_model(shape: ModelShape, dtype: torch.dtype) -> Any:
    """Built on the device itself, where drawing even 8 billion weights takes a moment."""
    with DEVICE:
        return seed_weights(AutoModelForCausalLM.from_config(transformers_config(shape), dtype=dtype))


def in_nf4(model: Any) -> Any:
    """The same weights, as `quantize: nf4` loads them."""
    options = {
        "quantization_config": nf4.loading_settings(model.dtype, FAMILIES[model.config.model_type]),
        "dtype": model.dtype,
        "device_map": {"": DEVICE},
    }
    quantised = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), **options)
    nf4.prepare(quantised, model.dtype)
    return quantised


def seeded_adapter(shape: ModelShape) -> dict[str, torch.Tensor]:
    """LoRA weights under PEFT's names. B is not zero, so that A has a gradient to compare too."""
    weights = {}
    for projection, (inputs, outputs) in shape.projections.items():
        for name, size in zip(lora_names(shape, *projection), [(LORA_RANK, inputs), (outputs, LORA_RANK)], strict=True):
            weights[name] = seeded_normal(name, size, torch.bfloat16, std=0.01).float()
    return weights


def save_model(shape: ModelShape, dtype: torch.dtype, folder: Path) -> None:
    """A model folder, for the programs that load only from disk."""
    seeded_model(shape, dtype).save_pretrained(folder)
    word_tokenizer(shape.vocabulary).save_pretrained(folder)
