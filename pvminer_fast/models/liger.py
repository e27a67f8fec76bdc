"""Liger's RoPE and SwiGLU, put on one model's layers only, and their probes. For GPUs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pvminer_fast.models.families import Family
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.probe import Outcome, Probe, compare


def install(decoder: Any, family: Family, swiglu: bool) -> None:
    from liger_kernel.ops import LigerRopeFunction, LigerSiLUMulFunction

    def gated(gate: nn.Module, up: nn.Module, down: nn.Module, hidden: Tensor) -> Tensor:
        return down(LigerSiLUMulFunction.apply(gate(hidden), up(hidden)))

    for layer in decoder.layers:
        if family.plain_rope:
            attention = layer.get_submodule(family.attention)
            attention.forward = _with_rope(attention, LigerRopeFunction.apply)
        if swiglu and family.activation == "silu" and len(family.mlp_in) == 2:
            projections = map(layer.get_submodule, family.mlp_in + family.mlp_out)
            layer.get_submodule(family.mlp).forward = partial(gated, *projections)


def _with_rope(attention: nn.Module, rope: Callable[..., Any]) -> Callable[..., Any]:
    """RoPE is a function of the model's source file. Swapping it during the call leaves other models as they are."""
    source: Any = sys.modules[type(attention).__module__]
    forward, original = attention.forward, source.apply_rotary_pos_emb

    def swapped(*arguments: Any, **keywords: Any) -> Any:
        source.apply_rotary_pos_emb = rope
        try:
            return forward(*arguments, **keywords)
        finally:
            source.apply_rotary_pos_emb = original

    return swapped


def checks(probe: Probe, shape: ModelShape, trainable: bool) -> dict[str, Callable[[], Outcome]]:
    from liger_kernel.ops import LigerRopeFunction, LigerSiLUMulFunction
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    tokens = 70

    def rope() -> Outcome:
        angles = probe.normal(1, tokens, shape.head_size // 2, trainable=False).repeat(1, 1, 2)
        heads = [probe.normal(1, count, tokens, shape.head_size) for count in (shape.heads, shape.kv_heads)]
        return compare(LigerRopeFunction.apply, apply_rotary_pos_emb, [*heads, angles.cos(), angles.sin()])

    def swiglu() -> Outcome:
        inputs = [probe.normal(1, tokens, shape.mlp) for _ in range(2)]
        return compare(LigerSiLUMulFunction.apply, lambda gate, up: torch.nn.functional.silu(gate) * up, inputs)

    return {"Liger RoPE": rope} | ({"Liger SwiGLU": swiglu} if trainable else {})
