"""Decoding attention to one long sequence in fp32 on a CPU, where PyTorch's fused kernel beats separate products."""

import torch
from torch import Tensor

from pvminer_kernels.paged.layout import Block
from pvminer_kernels.torch_private import cpu_attention


def attend(query: Tensor, key: Tensor, value: Tensor, block: Block, scale: float, output: Tensor, mass: Tensor) -> None:
    """Merge the block into `output` and its log-sum-exp `mass`. Those and `query` are [key heads, tokens, group, *]."""
    own, slots = slice(int(block.tokens[0, 0]), int(block.tokens[0, -1]) + 1), block.slots[0, :-1]
    in_order = bool((slots.diff() == 1).all())
    keys, values = (one.narrow(1, int(slots[0]), len(slots)) if in_order else one[:, slots] for one in (key, value))
    queries, masked = query[:, own], block.mask.shape[3]
    shared = len(slots) - masked if masked > 1 else len(slots)  # all tokens see these keys, and the others causally
    parts = []
    if shared:  # the heads that share keys go in as further queries, as the kernel is fastest with many
        stacked = queries.flatten(1, 2)[None]
        found = cpu_attention(stacked, keys[None, :, :shared], values[None, :, :shared], scale, causal=False)
        parts.append([one[0].unflatten(1, queries.shape[1:3]) for one in found])
    if shared < len(slots):
        rising = keys[:, None, shared:], values[:, None, shared:]
        found = cpu_attention(queries.transpose(1, 2), *rising, scale, causal=True)
        parts.append([one.transpose(1, 2) for one in found])
    for part, log_sum_exp in parts:
        output[:, own].lerp_(part, torch.sigmoid(log_sum_exp[..., None] - mass[:, own]))
        mass[:, own] = torch.logaddexp(mass[:, own], log_sum_exp[..., None])
