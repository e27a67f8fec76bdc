"""Tree attention on PyTorch's own kernels: the lead causally, then runs of queries against their ancestors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from pvminer_kernels.attention.layout import Block, TreeLayout
from pvminer_kernels.attention.reference import softmax_weights
from pvminer_kernels.sizes import ATTENTION_RUN
from pvminer_kernels.torch_private import cpu_attention, cpu_attention_backward


def _attend(function: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> Tensor:
    """Of [tokens, heads, size]."""
    return function(*(tensor.transpose(0, 1)[None] for tensor in tensors), **options)[0].transpose(0, 1)


class _TwoParts(torch.autograd.Function):
    """One softmax over keys that need no mask and keys that do. The first need no copy either, and take less time."""

    @staticmethod
    def forward(context: Any, mask: Tensor, scale: float, query: Tensor, *keys_and_values: Tensor) -> Tensor:
        plain, plain_mass = cpu_attention(query, keys_and_values[0], keys_and_values[1], scale)
        masked, masked_mass = cpu_attention(query, keys_and_values[2], keys_and_values[3], scale, mask=mask)
        share = torch.sigmoid(masked_mass - plain_mass)[..., None]
        output = torch.addcmul(plain * (1 - share), masked, share).to(query.dtype)
        context.save_for_backward(mask, query, output, torch.logaddexp(plain_mass, masked_mass), *keys_and_values)
        context.scale = scale
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        mask, query, output, mass, *seen = context.saved_tensors
        plain, masked = (
            cpu_attention_backward(upstream, query, *own, output, mass, scale=context.scale, mask=own_mask)
            for own, own_mask in ((seen[:2], None), (seen[2:], mask))
        )
        return None, None, plain[0] + masked[0], *plain[1:], *masked[1:]


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, block: Block, scale: float, cap: float | None
) -> Tensor:
    """One run, with its scores in memory. PyTorch's kernels take neither sinks nor a cap."""
    key, value = (tensor.index_select(0, block.keys).transpose(0, 1) for tensor in (key, value))
    grouped = query.transpose(0, 1).reshape(len(key), -1, query.shape[2])
    scores = (grouped @ key.mT * scale).view(query.shape[1], len(query), -1)
    weights = softmax_weights(scores, block.mask, sinks, cap).to(value.dtype)
    return (weights.reshape(*grouped.shape[:2], -1) @ value).view(*scores.shape[:2], -1).transpose(0, 1)


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scale: float, sinks: Tensor | None, cap: float | None
) -> Tensor:
    if sinks is not None or cap:
        blocks = layout.blocks(ATTENTION_RUN, 1, query.dtype, all_masked=True)
        pieces = zip(query.split([len(block.mask) for block in blocks]), blocks, strict=True)
        again = partial(checkpoint, _written_out, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([again(run, key, value, sinks, block, scale, cap) for run, block in pieces])
    lead, group = layout.lead, query.shape[1] // key.shape[1]
    blocks = layout.blocks(ATTENTION_RUN, group, query.dtype)
    first, *runs = query.split([lead, *(len(block.mask) // group for block in blocks)])
    parts = []
    if lead:
        own = [key[:lead], value[:lead]]
        if query.is_cuda:  # there, grouped heads in fp32 would fall back to storing every score
            own = [tensor.repeat_interleave(group, dim=1) for tensor in own]
        parts.append(
            _attend(
                scaled_dot_product_attention, first, *own, is_causal=True, scale=scale, enable_gqa=not query.is_cuda
            )
        )
    if not blocks:
        return torch.cat(parts)
    # One gather for all runs: in backward, each gather fills a gradient of every key.
    places, lengths = torch.cat([block.keys for block in blocks]), [len(block.keys) for block in blocks]
    keys, values = (tensor.index_select(0, places).split(lengths) for tensor in (key, value))
    for run, block, *seen in zip(runs, blocks, keys, values, strict=True):
        # The heads that share keys go in as further queries: the CPU's kernel is fastest from 768 of them.
        stacked = run.unflatten(1, (-1, group)).transpose(1, 2).flatten(0, 1)
        if block.unmasked:
            plain = key[: block.unmasked], value[: block.unmasked]
            output = _attend(partial(_TwoParts.apply, block.mask, scale), stacked, *plain, *seen)
        else:
            output = _attend(scaled_dot_product_attention, stacked, *seen, attn_mask=block.mask, scale=scale)
        parts.append(output.unflatten(0, (-1, group)).transpose(1, 2).flatten(1, 2))
    return torch.cat(parts)
