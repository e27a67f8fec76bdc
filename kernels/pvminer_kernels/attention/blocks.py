"""Tree attention on PyTorch's own kernels: the trunk causally, then runs of queries against their ancestors."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pvminer_kernels.attention.layout import TreeLayout

QUERIES = 256


def tree_attention(query: Tensor, key: Tensor, value: Tensor, layout: TreeLayout, scale: float) -> Tensor:
    if query.is_cuda:  # there, grouped heads with a mask would fall back to storing every score
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))

    def attend(*tensors: Tensor, mask: Tensor | None = None) -> Tensor:
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in tensors)
        output = scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
        )
        return output[0].transpose(0, 1)

    trunk, blocks = layout.trunk, layout.blocks(QUERIES, query.dtype)
    first, *runs = query.split([trunk, *(len(block.mask) for block in blocks)])
    parts = [attend(first, key[:trunk], value[:trunk])] if trunk else []
    for run, block in zip(runs, blocks, strict=True):
        parts.append(attend(run, key.index_select(0, block.keys), value.index_select(0, block.keys), mask=block.mask))
    return torch.cat(parts)
