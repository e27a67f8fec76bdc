"""The convolution and the gated delta rule as their definitions read: one token at a time, from its parent."""

from collections.abc import Sequence

import torch
from torch import Tensor


def tree_convolution(inputs: Tensor, weight: Tensor, parents: Sequence[int], tails: Tensor) -> tuple[Tensor, Tensor]:
    """With the tail after every token."""
    seen: list[Tensor] = []
    for token, parent in enumerate(parents):
        seen.append(torch.cat([tails[-1 - parent] if parent < 0 else seen[parent][1:], inputs[token, None]]))
    windows = torch.stack(seen)
    return (windows * weight.T).sum(1), windows[:, 1:]


def gated_delta(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, parents: Sequence[int], states: Tensor
) -> tuple[Tensor, Tensor]:
    """With the state after every token."""
    query, key = (tensor.repeat_interleave(value.shape[1] // key.shape[1], dim=1) for tensor in (query, key))
    after: list[Tensor] = []
    for token, parent in enumerate(parents):
        faded = (states[-1 - parent] if parent < 0 else after[parent]) * log_decay[token, :, None, None].exp()
        missing = value[token] - torch.einsum("hk,hkv->hv", key[token], faded)
        after.append(faded + torch.einsum("h,hk,hv->hkv", rate[token], key[token], missing))
    return torch.einsum("thk,thkv->thv", query, torch.stack(after)), torch.stack(after)
