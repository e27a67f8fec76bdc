"""Frozen projections with LoRA, y = x W^T + (x A^T) B^T, as one autograd node a block. B includes LoRA's scale.

Projections of one input share one product with their stacked A. The adapter's term is written first and the large
product adds to it, which saves a pass over the output.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from pvminer_kernels.backend import Backend, launching_on, uses_triton
from pvminer_kernels.lora import swiglu, swiglu_torch

Activation = Literal["silu", "gelu_pytorch_tanh"]
Frozen = Tensor | Callable[[], Tensor]  # a function is called just before each product, as to dequantise a weight


def lora_projections(
    inputs: Tensor, weights: Sequence[Frozen], biases: Sequence[Tensor | None], a: Tensor, bs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Apply k projections to `inputs` [..., width]. `a` is [k rank, width], and each of `bs` [outputs, rank]."""
    return _Projections.apply(inputs, biases, a, *bs, *weights)


def lora_mlp(
    inputs: Tensor,
    weights: Sequence[Frozen],
    a_in: Tensor,
    a_out: Tensor,
    bs: Sequence[Tensor],
    backend: Backend = "auto",
    activation: Activation = "silu",
) -> Tensor:
    """down(activation(gate(x)) up(x)). `weights` and `bs` are in that order. `a_in` stacks the A of gate and up."""
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise ValueError(f"activation must be 'silu' or 'gelu_pytorch_tanh', not {activation!r}")
    kernels = swiglu if uses_triton(backend, inputs) and len(a_out) <= swiglu.MAX_RANK else swiglu_torch
    with launching_on(inputs):
        return _Mlp.apply(inputs, (kernels, activation != "silu"), a_in, a_out, *(b.contiguous() for b in bs), *weights)


def _matrix(weight: Frozen) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight()


def _project(inputs: Tensor, rows: Tensor, weight: Frozen, bias: Tensor | None, low: Tensor, b: Tensor) -> Tensor:
    return linear(low, b, bias).addmm_(rows, _matrix(weight).T).view(*inputs.shape[:-1], -1)


def _input_gradients(
    context: Any,
    inputs: Tensor,
    a: Tensor,
    upstreams: Sequence[Tensor],
    weights: Sequence[Frozen],
    bs: Sequence[Tensor],
) -> tuple[Tensor | None, Tensor]:
    """The gradients of the input, if it needs one, and of the stacked A."""
    d_low = inputs.new_empty(len(upstreams[0]), len(a))
    for upstream, b, part in zip(upstreams, bs, d_low.chunk(len(bs), dim=1), strict=True):
        torch.mm(upstream, b, out=part)
    d_a = d_low.T @ inputs.flatten(0, -2)
    if not context.needs_input_grad[0]:
        return None, d_a
    d_inputs = d_low @ a
    for upstream, weight in zip(upstreams, weights, strict=True):
        d_inputs.addmm_(upstream, _matrix(weight))
    return d_inputs.view(inputs.shape), d_a


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, biases: Sequence[Tensor | None], a: Tensor, *bs_and_weights: Tensor
    ) -> tuple[Tensor, ...]:
        bs, weights = bs_and_weights[: len(biases)], bs_and_weights[len(biases) :]
        rows = inputs.flatten(0, -2)
        low = linear(rows, a)
        context.save_for_backward(inputs, low, a, *bs)
        context.weights = weights  # the parameters themselves: ZeRO-3 empties and refills them before backward
        parts = zip(weights, biases, low.chunk(len(bs), dim=1), bs, strict=True)
        return tuple(_project(inputs, rows, *part) for part in parts)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low, a, *bs = context.saved_tensors
        upstreams = tuple(upstream.flatten(0, -2) for upstream in upstreams)
        d_bs = [upstream.T @ part for upstream, part in zip(upstreams, low.chunk(len(bs), dim=1), strict=True)]
        d_inputs, d_a = _input_gradients(context, inputs, a, upstreams, context.weights, bs)
        return d_inputs, None, d_a, *d_bs, *[None] * len(bs)


class _Mlp(torch.autograd.Function):
    """Keeps only the frozen products of gate and up. The activation adds their adapters, and is redone in backward."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, activation: Any, a_in: Tensor, a_out: Tensor, *bs_and_weights: Tensor
    ) -> Tensor:
        bs, weights = bs_and_weights[:3], bs_and_weights[3:]
        rows = inputs.flatten(0, -2)
        gate, up, low_in = (linear(rows, _matrix(each)) for each in (*weights[:2], a_in))
        kernels, gelu = activation
        inner = kernels.forward(gate, up, low_in, bs[0], bs[1], gelu)
        low_out = linear(inner, a_out)
        context.save_for_backward(inputs, gate, up, low_in, low_out, a_in, a_out, *bs)
        context.activation, context.weights = activation, weights
        return _project(inputs, inner, weights[2], None, low_out, bs[2])

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, up, low_in, low_out, a_in, a_out, *bs = context.saved_tensors
        upstream, weights = upstream.flatten(0, -2), context.weights
        kernels, gelu = context.activation
        d_gate, d_up, d_b_gate, d_b_up, d_a_out = kernels.backward(
            gate, up, low_in, bs[0], bs[1], upstream @ _matrix(weights[2]), upstream @ bs[2], a_out.contiguous(), gelu
        )
        d_inputs, d_a_in = _input_gradients(context, inputs, a_in, (d_gate, d_up), weights[:2], bs[:2])
        return d_inputs, None, d_a_in, d_a_out, d_b_gate, d_b_up, upstream.T @ low_out, None, None, None
