"""The head's epilogue in Triton: the sums of `AnswerScores`, one program an answer and so without atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

LINE = 256


@triton.jit(do_not_specialize=["answer_count"])
def answer_sums(
    logprobs: tl.tensor, edges: tl.tensor, offsets: tl.tensor, role_weights: tl.tensor, gate_weights: tl.tensor,
    log_threshold: float, sums: tl.tensor, answer_count: int, LINE: tl.constexpr,
) -> None:  # fmt: skip
    answer = tl.program_id(0)
    stop = tl.load(offsets + answer + 1)
    weighted = tl.zeros((LINE,), tl.float32)
    gated, gate_mass, total, gated_tokens = weighted, weighted, weighted, weighted
    for start in range(tl.load(offsets + answer), stop, LINE):
        place = start + tl.arange(0, LINE)
        inside = place < stop
        logprob = tl.load(logprobs + tl.load(edges + place, inside, 0), inside, 0.0)
        gate = tl.where(logprob < log_threshold, tl.load(gate_weights + place, inside, 0.0), 0.0)
        weighted += tl.load(role_weights + place, inside, 0.0) * logprob
        gated -= gate * logprob
        gate_mass += gate
        total += logprob
        gated_tokens += tl.where(gate > 0, 1.0, 0.0)
    tl.store(sums + answer, tl.sum(weighted))
    tl.store(sums + answer_count + answer, tl.sum(gated))
    tl.store(sums + 2 * answer_count + answer, tl.sum(gate_mass))
    tl.store(sums + 3 * answer_count + answer, tl.sum(total))
    tl.store(sums + 4 * answer_count + answer, tl.sum(gated_tokens))


class AnswerSums(torch.autograd.Function):
    """Takes and returns what `reference.answer_sums` does."""

    @staticmethod
    def forward(
        context: Any,
        logprobs: Tensor,
        edges: Tensor,
        offsets: Tensor,
        role_weights: Tensor,
        gate_weights: Tensor,
        log_threshold: float,
    ) -> tuple[Tensor, ...]:
        tensors = [tensor.contiguous() for tensor in (logprobs, edges, offsets, role_weights, gate_weights)]
        count = len(offsets) - 1
        sums = logprobs.new_empty(5, count)
        answer_sums[(count,)](*tensors, log_threshold, sums, count, LINE)
        context.save_for_backward(*tensors)
        context.log_threshold = log_threshold
        return sums.unbind()

    @staticmethod
    @once_differentiable
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        logprobs, edges, offsets, role_weights, gate_weights = context.saved_tensors
        # The padding gives 0 to edges before the first offset and after the last.
        answers = torch.searchsorted(offsets, torch.arange(len(edges), device=edges.device), right=True)
        d_weighted, d_gated, _, d_total, _ = torch.nn.functional.pad(torch.stack(upstream), (1, 1))[:, answers]
        gate = gate_weights * (logprobs[edges] < context.log_threshold)
        per_edge = role_weights * d_weighted - gate * d_gated + d_total
        return torch.zeros_like(logprobs).index_add_(0, edges, per_edge), None, None, None, None, None
