"""Choosing a token, in PyTorch."""

import torch
from torch import Tensor


def choose_tokens(logits: Tensor, allowed: Tensor | None, noise: Tensor | None, temperature: float) -> Tensor:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    if allowed is not None:
        bits = allowed.view(torch.uint8)[..., None] & (1 << torch.arange(8, device=logits.device)).byte()
        bits = torch.nn.functional.pad(bits.flatten(1), (0, logits.shape[1] - 32 * allowed.shape[1]))
        scores.masked_fill_(bits == 0, -torch.inf)
    peak, tokens = scores.max(1, keepdim=True)
    weights = scores.sub_(peak).exp_()
    if noise is not None:
        sums = weights.cumsum(1)
        drawn = torch.searchsorted(sums, noise[:, None] * sums[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
        tokens = torch.where(weights.gather(1, drawn) > 0, drawn, tokens)  # rounding can step past the last
    return torch.stack([tokens[:, 0].to(weights.dtype), (weights.gather(1, tokens)[:, 0] / weights.sum(1)).log()])
