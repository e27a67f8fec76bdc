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
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    tokens = torch.arange(len(key))
    places = (tokens if queries is None else queries)[:, None]
    visible = (tokens <= places) & (places < subtree_end.cpu())
    if window:  # the last so many of the ancestors
        visible &= visible.flip(1).cumsum(1).flip(1) <= window
    scores = torch.einsum("ihd,jhd->hij", query, key) * scale
    weights = softmax_weights(scores, torch.where(visible, 0.0, -torch.inf).to(query), sinks, cap)
    return torch.einsum("hij,jhd->ihd", weights.to(value.dtype), value)


def softmax_weights(scores: Tensor, mask: Tensor, sinks: Tensor | None, cap: float | None) -> Tensor:
    """Of scaled scores [heads, queries, keys], with an additive mask."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], -1).softmax(-1)[..., :-1]
