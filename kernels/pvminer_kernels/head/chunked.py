"""The head's sweep in PyTorch: a bounded number of rows at a time, against the whole vocabulary."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pvminer_kernels.sizes import SCRATCH_LOGITS


def slope(logits: Tensor, cap: float) -> Tensor:
    """The cap's derivative, from the capped logits."""
    return logits.square().div_(-(cap**2)).add_(1)


def _logit_chunks(hidden: Tensor, weight: Tensor, cap: float | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their fp32 logits, and room for as many values of the input's type. Each chunk reuses the memory."""
    step = max(1, SCRATCH_LOGITS // len(weight))
    scratch = hidden.new_empty(min(step, len(hidden)), len(weight))
    wide = scratch if scratch.dtype == torch.float32 else torch.empty_like(scratch, dtype=torch.float32)
    for start in range(0, len(hidden), step):
        rows = hidden[start : start + step]
        narrow = torch.mm(rows, weight.T, out=scratch[: len(rows)])
        logits = wide[: len(rows)].copy_(narrow)
        yield slice(start, start + step), logits.div_(cap).tanh_().mul_(cap) if cap else logits, narrow


def forward(
    hidden: Tensor, weight: Tensor, targets: Tensor, others: Tensor | None, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' logits, the log odds against them, and the `rest` that scales `others`."""
    target_logits, shift, rest = hidden.new_empty(3, len(hidden), dtype=torch.float32)
    for rows, logits, narrow in _logit_chunks(hidden, weight, cap):
        target_logits[rows] = logits.gather(1, targets[rows, None]).squeeze(1)
        slopes = slope(logits, cap) if cap and others is not None else None
        logits.scatter_(1, targets[rows, None], -torch.inf)
        shift[rows] = logits.amax(1).clamp(min=-1e30)
        rest[rows] = logits.sub_(shift[rows, None]).exp_().sum(1)
        if others is not None:
            logits.div_(rest[rows, None].clamp(min=1))  # first, as the sum could pass fp16's range
            others[rows] = narrow.copy_(logits if slopes is None else logits.mul_(slopes)) @ weight
    return target_logits, shift - target_logits + rest.log(), torch.ones_like(rest)


def hidden_gradient(
    weight: Tensor, targets: Tensor, others: Tensor, rest: Tensor, at_target: Tensor, slopes: Tensor | None
) -> Tensor:
    own = weight[targets] if slopes is None else weight[targets] * slopes[:, None]
    return (at_target[:, None] * (own - others / rest[:, None])).to(weight.dtype)


def weight_gradient(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    log_sum_exp: Tensor,
    upstream: Tensor,
    at_target: Tensor,
    cap: float | None,
) -> Tensor:
    total = torch.zeros_like(weight, dtype=torch.float32)
    for rows, logits, narrow in _logit_chunks(hidden, weight, cap):
        slopes = slope(logits, cap) if cap else None
        d_logits = logits.sub_(log_sum_exp[rows, None]).exp_().mul_(-upstream[rows, None])
        d_logits.scatter_(1, targets[rows, None], at_target[rows, None])
        add_product(total, narrow.copy_(d_logits if slopes is None else d_logits.mul_(slopes)).T, hidden[rows])
    return total.to(weight.dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, for an fp32 total and factors of any one type. Only cuBLAS mixes the types itself."""
    if left.is_cuda and left.dtype in (torch.float16, torch.bfloat16):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
