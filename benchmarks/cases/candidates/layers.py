"""Candidates for the rest of a layer: Q, K and V in one product, and the residual added inside the norm."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.models import LORA_RANK
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels import lora_projections
from pvminer_kernels.probe import Probe

Ways = tuple[list[Tensor], dict[str, Any]]  # the inputs, and each way's function of them


def projection_ways(probe: Probe, shape: ModelShape, tokens: int) -> Ways:
    """The frozen weights would be views of one matrix, so joining them costs nothing in a step."""
    widths = [shape.projections[0, name][1] for name in shape.family.attention_in]
    weight = probe.normal(sum(widths), shape.hidden, scale=0.02, trainable=False)
    bias = probe.normal(sum(widths), trainable=False) if shape.qkv_bias else None
    biases = [None] * 3 if bias is None else bias.split(widths)

    def present(hidden: Tensor, a: Tensor, *bs: Tensor) -> tuple[Tensor, ...]:
        return lora_projections(hidden, weight.split(widths), biases, a, bs)

    def joined(hidden: Tensor, a: Tensor, *bs: Tensor) -> list[Tensor]:
        [output] = lora_projections(hidden, [weight], [bias], a, [torch.block_diag(*bs)])
        return [part.contiguous() for part in output.split(widths, dim=1)]  # as RoPE and attention want them

    adapters = [probe.normal(3 * LORA_RANK, shape.hidden, scale=0.02)]
    adapters += [probe.normal(width, LORA_RANK, scale=0.02) for width in widths]
    return [probe.normal(tokens, shape.hidden), *adapters], {"present": present, "one product": joined}


def norm_ways(probe: Probe, shape: ModelShape, tokens: int) -> Ways:
    from liger_kernel.ops import LigerFusedAddRMSNormFunction

    weight, epsilon = probe.normal(shape.hidden, trainable=False), 1e-6

    def present(hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = hidden + residual
        return torch.nn.functional.rms_norm(total, weight.shape, weight, epsilon), total

    def fused(hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return LigerFusedAddRMSNormFunction.apply(hidden, residual, weight, epsilon)

    return [probe.normal(tokens, shape.hidden) for _ in range(2)], {"present": present, "fused by Liger": fused}
