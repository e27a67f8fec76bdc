"""Decoding attention on PyTorch's matrix products, from the least shared level to the most.

The levels so far enter the next one's softmax as one more key, whose score is their log-sum-exp. So the largest level,
the instruction, needs none of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pvminer_kernels.paged import fused
from pvminer_kernels.paged.layout import TOKEN_MULTIPLE, PagedLayout, is_long
from pvminer_kernels.sizes import CPU_RUN, GPU_RUN


@contextmanager
def _products_in_bf16(wanted: bool) -> Iterator[None]:
    """On a CPU, fp32 products then round their operands to bf16, and take half the time or less. Sums stay fp32."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "bf16" if wanted else before
    try:
        yield
    finally:
        settings.fp32_precision = before


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PagedLayout,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    cap: float | None,
) -> Tensor:
    window = window if window and window <= layout.positions.max() else None
    key_heads, size = key.shape[::2]
    query = query.unflatten(1, (key_heads, -1)).transpose(0, 1).float()  # [key heads, tokens, group, size]
    output, log_sum_exp = query.new_zeros(query.shape), query.new_full((*query.shape[:3], 1), -torch.inf)
    if sinks is not None:
        log_sum_exp[:] = sinks.view(key_heads, 1, -1, 1)
    first_slots = torch.arange(key_heads, device=key.device)[:, None] * key.shape[1]
    for level, blocks in reversed(list(enumerate(layout.blocks(query.device, window)))):
        for block in blocks:
            tokens, slots, mask = block
            if key.is_cpu and key.dtype == torch.float32 and is_long(*slots.shape) and not (window or cap):
                fused.attend(query, key, value, block, scale, output, log_sum_exp)
                continue
            places = (first_slots + slots.flatten()).flatten()  # a CPU is fastest at gathering whole rows
            keys, values = (
                one.flatten(0, 1).index_select(0, places).view(-1, slots.shape[1], size) for one in (key, value)
            )
            # On a CPU each new shape of a bf16 product takes a millisecond to prepare, which only long keys repay.
            narrow = key.is_cuda or is_long(*slots.shape)
            keys, values = keys.float(), values if narrow else values.float()
            run = (GPU_RUN if key.is_cuda else 2 * CPU_RUN) // (slots.numel() * key_heads * query.shape[2])
            run = max(1, run // TOKEN_MULTIPLE) * TOKEN_MULTIPLE
            with _products_in_bf16(narrow and key.dtype == torch.bfloat16):
                for own, own_mask in zip(tokens.split(run, 1), mask.split(run, 1), strict=True):
                    queries = query[:, own]  # [key heads, segments, tokens, group, size]
                    flat = queries.view(len(keys), -1, size)
                    scores = flat.new_empty(*flat.shape[:2], keys.shape[1]).baddbmm_(flat, keys.mT, beta=0, alpha=scale)
                    if cap:
                        scores.div_(cap).tanh_().mul_(cap)
                    grid = scores.view(*queries.shape[:4], -1)
                    grid[..., -mask.shape[3] :] += own_mask
                    grid[..., -1:] = log_sum_exp[:, own]
                    peak = grid.amax(-1, keepdim=True) if level else None
                    torch.softmax(scores, -1, out=scores)
                    if peak is not None:  # any score, less the log of its weight
                        log_sum_exp[:, own] = peak - grid.amax(-1, keepdim=True).log()
                    earlier = grid[..., -1:] * output[:, own]
                    grid[..., -1] = 0
                    output[:, own] = earlier.add_((scores.to(values.dtype) @ values).view(queries.shape))
    return output.transpose(0, 1).flatten(1, 2).to(value.dtype)
