"""Tree attention on PyTorch's own kernels: the lead causally, then runs of queries against their ancestors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pvminer_kernels.attention.layout import TreeLayout
from pvminer_kernels.sizes import ATTENTION_RUN


def _attend(*tensors: Tensor, **options: Any) -> Tensor:
    """Of [tokens, heads, size]."""
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in tensors)
    return scaled_dot_product_attention(queries, keys, values, **options)[0].transpose(0, 1)


def tree_attention(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scale: float) -> Tensor:
    lead, group = layout.lead, query.shape[1] // key.shape[1]
    blocks = layout.blocks(ATTENTION_RUN, group, query.dtype)
    first, *runs = query.split([lead, *(len(block.mask) // group for block in blocks)])
    parts = []
    if lead:
        own = [key[:lead], value[:lead]]
        if query.is_cuda:  # there, grouped heads in fp32 would fall back to storing every score
            own = [tensor.repeat_interleave(group, dim=1) for tensor in own]
        parts.append(_attend(first, *own, is_causal=True, scale=scale, enable_gqa=not query.is_cuda))
    if not blocks:
        return torch.cat(parts)
    # One gather for all runs: in backward, each gather fills a gradient of every key.
    places, lengths = torch.cat([block.keys for block in blocks]), [len(block.keys) for block in blocks]
    keys, values = (tensor.index_select(0, places).split(lengths) for tensor in (key, value))
    for run, block, *seen in zip(runs, blocks, keys, values, strict=True):
        # The heads that share keys go in as further queries: the CPU's kernel is fastest from 768 of them.
        stacked = run.unflatten(1, (-1, group)).transpose(1, 2).flatten(0, 1)
        output = _attend(stacked, *seen, attn_mask=block.mask, scale=scale)
        parts.append(output.unflatten(0, (-1, group)).transpose(1, 2).flatten(1, 2))
    return torch.cat(parts)
