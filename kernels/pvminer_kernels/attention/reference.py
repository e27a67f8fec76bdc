"""Tree attention as its definition reads, with a tokens x tokens mask."""

import torch
from torch import Tensor


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    subtree_end: Tensor,
    scale: float,
    queries: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    tokens = torch.arange(len(key))
    places = (tokens if queries is None else queries)[:, None]
    visible = (tokens <= places) & (places < subtree_end.cpu())
    if window:  # the last so many of the ancestors
        visible &= visible.flip(1).cumsum(1).flip(1) <= window
    visible = visible.to(query.device)
    scores = (torch.einsum("ihd,jhd->hij", query, key) * scale).masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1, dtype=torch.promote_types(query.dtype, torch.float32))
    return torch.einsum("hij,jhd->ihd", weights.to(value.dtype), value)
