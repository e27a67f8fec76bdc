"""From logits to each row's next token, greedy or sampled, among those that a grammar allows."""

import torch
from torch import Tensor

from pvminer_kernels.backend import Backend, launching_on, row_runs, uses_triton
from pvminer_kernels.choice import kernels, reference

COLUMNS, WARPS = 2048, 8


def choose_tokens(
    logits: Tensor,
    allowed: Tensor | None = None,
    noise: Tensor | None = None,
    temperature: float = 1.0,
    backend: Backend = "auto",
) -> Tensor:
    """fp32 [2, rows]: each row's token, and its log-prob among the allowed ones at this temperature.

    `allowed` is int32 [rows, words], with a bit for each token. Without `noise` the token is the first most likely one.
    With a number from [0, 1) for each row, it is the first at which the cumulative probability passes that number.
    """
    if any(one is not None and len(one) != len(logits) for one in (allowed, noise)):
        raise ValueError("allowed and noise must have a row for each row of logits")
    if not uses_triton(backend, logits):
        parts = []
        for run in row_runs(logits):
            own_allowed, own_noise = (None if one is None else one[run] for one in (allowed, noise))
            parts.append(reference.choose_tokens(logits[run], own_allowed, own_noise, temperature))
        return torch.cat(parts, 1)
    (rows, vocabulary), output = logits.shape, logits.new_empty(2, len(logits), dtype=torch.float32)
    tensors = (None if one is None else one.contiguous() for one in (logits, allowed, noise))
    words = 0 if allowed is None else allowed.shape[1]
    with launching_on(logits):
        kernels.choose[(rows,)](*tensors, output, vocabulary, words, rows, float(temperature), COLUMNS, num_warps=WARPS)
    return output
