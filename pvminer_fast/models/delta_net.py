"""A gated DeltaNet layer on a tree. transformers' own forward would carry the state from one branch into the next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from torch.utils.checkpoint import checkpoint

from pvminer_fast.models.attention_arguments import check_arguments
from pvminer_kernels import RecurrenceLayout, gated_delta, tree_convolution

# Of the inputs [tokens, width], the layout, and any stored tails and states: the output, and those that are kept.
Rule = Callable[[Tensor, RecurrenceLayout, Sequence[Tensor | None]], tuple[Tensor, Sequence[Tensor]]]
Recur = Callable[[int, Tensor, Rule], Tensor]  # runs the rule in this layer on the pass's inputs
_LENGTH_EPSILON = 1e-6


def forward(module: Any, hidden_states: Tensor, *, attend: Any, attention_mask: None = None, **others: Any) -> Tensor:
    """The rule's values in fp32 are many and cheap, so backward computes them again."""
    check_arguments(attention_mask, others)
    parts = [project(hidden_states) for project in (module.in_proj_qkv, module.in_proj_b, module.in_proj_a)]
    inputs, gate = torch.cat(parts, -1).squeeze(0), module.in_proj_z(hidden_states)

    def mix(inputs: Tensor, gate: Tensor) -> Tensor:
        output = attend.recurrence(module.layer_idx, inputs, partial(_rule, module))
        return module.norm(output, gate.view(output.shape)).view(gate.shape)

    again = partial(checkpoint, mix, use_reentrant=False, preserve_rng_state=False)
    return module.out_proj((again if torch.is_grad_enabled() else mix)(inputs, gate))


def _rule(
    module: Any, inputs: Tensor, layout: RecurrenceLayout, stored: Sequence[Tensor | None]
) -> tuple[Tensor, Sequence[Tensor]]:
    channels, rate, step = inputs.split([module.conv_dim, module.num_v_heads, module.num_v_heads], -1)
    channels, tails = tree_convolution(channels, module.conv1d.weight.squeeze(1), layout, stored[0])
    directions, value = silu(channels).split([2 * module.key_dim, module.value_dim], -1)
    directions = directions.unflatten(1, (-1, module.head_k_dim)).float()
    query, key = (directions * (directions.square().sum(-1, keepdim=True) + _LENGTH_EPSILON).rsqrt()).chunk(2, 1)
    log_decay = softplus(step.float() + module.dt_bias) * -module.A_log.float().exp()
    value = value.unflatten(1, (module.num_v_heads, -1))
    output, states = gated_delta(
        query * module.head_k_dim**-0.5, key, value, log_decay, rate.sigmoid(), layout, stored[1]
    )
    return output, (tails, states)
