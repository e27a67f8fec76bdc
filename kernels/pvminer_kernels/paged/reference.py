"""Decoding attention by its definition: one softmax over all the slots that a token sees."""

import torch
from torch import Tensor

from pvminer_kernels.attention.reference import softmax_weights
from pvminer_kernels.paged.layout import PagedLayout
from pvminer_kernels.sizes import PAGE


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PagedLayout,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    visible = torch.zeros(len(query), key.shape[1], dtype=torch.bool)
    for first, stop, start, length, pages in (segment for level in layout.levels for segment in level):
        places = torch.arange(length)
        slots = torch.tensor(pages)[places // PAGE] * PAGE + places % PAGE
        behind = torch.from_numpy(layout.positions[first:stop, None]) - (start + places)
        visible[first:stop, slots] = (behind >= 0) & (behind < (window or torch.inf))
    key, value = (tensor.repeat_interleave(query.shape[1] // len(key), dim=0) for tensor in (key, value))
    mask = torch.where(visible, 0.0, -torch.inf).to(query)
    weights = softmax_weights(query.transpose(0, 1) @ key.mT * scale, mask, sinks, cap)
    return (weights.to(value.dtype) @ value).transpose(0, 1)
