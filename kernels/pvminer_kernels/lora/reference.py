"""The LoRA blocks as their definitions read, differentiated by autograd."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import gelu, linear, silu


def lora_projections(
    inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], a: Tensor, bs: Sequence[Tensor]
) -> list[Tensor]:
    parts = zip(weights, biases, a.chunk(len(bs)), bs, strict=True)
    return [linear(inputs, weight, bias) + inputs @ own_a.T @ b.T for weight, bias, own_a, b in parts]


def lora_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    a_in: Tensor,
    a_out: Tensor,
    bs: Sequence[Tensor],
    activation: str = "silu",
) -> Tensor:
    gate, up = lora_projections(inputs, weights[:2], [None, None], a_in, bs[:2])
    opened = silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")
    return lora_projections(opened * up, weights[2:], [None], a_out, bs[2:])[0]
