"""RMS normalisation in PyTorch that keeps no fp32 copy of its input, for where no fused kernel runs."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_kernels.backend import row_runs


def rms_normalize(hidden: Tensor, epsilon: float) -> Tensor:
    """hidden / sqrt(mean(hidden^2) + epsilon) along the last axis, computed in fp32."""
    return _Normalize.apply(hidden.flatten(0, -2), epsilon).view(hidden.shape)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, epsilon: float) -> Tensor:
        output, scale = hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        for rows in row_runs(hidden):
            wide = hidden[rows].float()
            scale[rows] = (wide.square().mean(1, keepdim=True) + epsilon).rsqrt()
            output[rows] = wide * scale[rows]
        context.save_for_backward(hidden, scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        hidden, scale = context.saved_tensors
        gradient = torch.empty_like(hidden)
        for rows in row_runs(hidden):
            unit, scaled = hidden[rows] * scale[rows], upstream[rows] * scale[rows]
            gradient[rows] = scaled.addcmul_(unit, (scaled * unit).mean(1, keepdim=True), value=-1)
        return gradient, None
