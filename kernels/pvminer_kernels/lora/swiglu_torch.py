"""What `swiglu.py` computes, in PyTorch, a run of rows at a time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pvminer_kernels.backend import row_runs


def _adapted(
    gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for rows in row_runs(gate):
        low_gate, low_up = low[rows].chunk(2, dim=1)
        yield rows, gate[rows].addmm(low_gate, b_gate.T), up[rows].addmm(low_up, b_up.T)


def forward(gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, gelu: bool) -> Tensor:
    inner = torch.empty_like(gate)
    for rows, own_gate, own_up in _adapted(gate, up, low, b_gate, b_up):
        opened = functional.gelu(own_gate, approximate="tanh") if gelu else functional.silu(own_gate, inplace=True)
        torch.mul(opened, own_up, out=inner[rows])
    return inner


def backward(
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    d_inner: Tensor,
    d_low: Tensor,
    a_out: Tensor,
    gelu: bool,
) -> tuple[Tensor, ...]:
    d_gate, d_up = d_inner, torch.empty_like(up)
    d_a_out = torch.zeros_like(a_out, dtype=torch.promote_types(a_out.dtype, torch.float32))
    derivative = partial(torch.ops.aten.gelu_backward, approximate="tanh") if gelu else torch.ops.aten.silu_backward
    for rows, own_gate, own_up in _adapted(gate, up, low, b_gate, b_up):
        upstream = d_inner[rows].addmm_(d_low[rows], a_out)
        opened = functional.gelu(own_gate, approximate="tanh") if gelu else functional.silu(own_gate)
        torch.mul(upstream, opened, out=d_up[rows])
        d_a_out += d_low[rows].T @ opened.mul_(own_up)
        derivative(upstream.mul_(own_up), own_gate, grad_input=upstream)
    low_gate, low_up = low.chunk(2, dim=1)
    return d_gate, d_up, d_gate.T @ low_gate, d_up.T @ low_up, d_a_out.to(a_out.dtype)
