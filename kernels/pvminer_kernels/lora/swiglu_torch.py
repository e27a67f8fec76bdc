"""What `swiglu.py` computes, in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def _adapted(gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor) -> tuple[Tensor, Tensor]:
    low_gate, low_up = low.chunk(2, dim=1)
    return gate.addmm(low_gate, b_gate.T), up.addmm(low_up, b_up.T)


def forward(gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor) -> Tensor:
    gate, up = _adapted(gate, up, low, b_gate, b_up)
    return silu(gate, inplace=True).mul_(up)


def backward(
    gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, d_inner: Tensor, d_low: Tensor, a_out: Tensor
) -> tuple[Tensor, ...]:
    gate, up = _adapted(gate, up, low, b_gate, b_up)
    d_inner.addmm_(d_low, a_out)
    opened = silu(gate)
    d_up = d_inner * opened
    d_a_out = d_low.T @ opened.mul_(up)
    d_gate = torch.ops.aten.silu_backward(d_inner.mul_(up), gate, grad_input=d_inner)
    low_gate, low_up = low.chunk(2, dim=1)
    return d_gate, d_up, d_gate.T @ low_gate, d_up.T @ low_up, d_a_out
