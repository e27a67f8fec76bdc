"""Log-probs of target tokens and their sums over answers, without a rows x vocabulary tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pvminer_kernels.backend import Backend, launching_on, uses_triton
from pvminer_kernels.head import chunked, reference, sweep
from pvminer_kernels.head.sums import AnswerSums
from pvminer_kernels.torch_private import assert_on_device


class AnswerScores(NamedTuple):
    """fp32, one entry per answer. l is a token's log-prob, w and v its weights, and g is 1 below the threshold."""

    weighted: Tensor  # sum w l
    gated: Tensor  # sum g v (-l)
    gate_mass: Tensor  # sum g v
    total: Tensor  # sum l
    gated_tokens: Tensor  # how many tokens have g v > 0


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, backend: Backend = "auto", cap: float | None = None
) -> Tensor:
    """log softmax(hidden @ weight.T)[targets]: [rows, width], [vocabulary, width], [rows] -> fp32 [rows].

    A `cap` first turns each logit z into cap tanh(z / cap).
    """
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, weight, targets))
        raise ValueError(f"hidden, weight and targets must be [N, H], [V, H] and [N], not {shapes}")
    if hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} and weight is {weight.dtype}; cast one to the other")
    _assert_within(targets, len(weight), "every target must be a row of weight")
    implementation = sweep if uses_triton(backend, hidden) else chunked
    wants_others = torch.is_grad_enabled() and hidden.requires_grad
    arguments = hidden.contiguous(), weight.contiguous(), targets.long().contiguous()
    with launching_on(hidden):
        return _TokenLogprobs.apply(*arguments, implementation, wants_others, float(cap) if cap else None)


def score_answers(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    edges: Tensor,
    offsets: Tensor,
    role_weights: Tensor,
    gate_weights: Tensor,
    threshold: float,
    backend: Backend = "auto",
    cap: float | None = None,
) -> AnswerScores:
    """Sum log-probs over answers. Answer a is the rows `edges[offsets[a]:offsets[a + 1]]`, which others may share."""
    if not edges.shape == role_weights.shape == gate_weights.shape:
        raise ValueError("edges, role_weights and gate_weights must have one shape")
    _assert_within(edges, len(hidden), "every edge must be a row of hidden")
    _assert_within(offsets, len(edges) + 1, "every offset must be a place in edges")
    logprobs = token_logprobs(hidden, weight, targets, backend, cap)
    add_up = AnswerSums.apply if uses_triton(backend, hidden) else reference.answer_sums
    log_threshold = math.log(threshold) if threshold > 0 else -math.inf
    with launching_on(hidden):
        sums = add_up(logprobs, edges, offsets, role_weights.float(), gate_weights.float(), log_threshold)
    return AnswerScores(*sums)


def _assert_within(indices: Tensor, limit: int, message: str) -> None:
    """The kernels do not check bounds. This does, without making the host wait for the device."""
    assert_on_device(((indices >= 0) & (indices < limit)).all(), message)


class _TokenLogprobs(torch.autograd.Function):
    """Works with the odds against the target, rest / target, where rest sums exp(logit) over the other tokens.

    Both log p and 1 - p follow from the odds without cancellation, so confident tokens keep their gradient:
    d log p / d hidden = (1 - p) (weight[target] - others / rest), where others = sum of exp(logit) weight[token].
    The forward pass gathers `others` while it has the logits, so a frozen head needs no third vocabulary product.
    Under a cap, each token's row of the weight counts times the cap's slope at its logit.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        implementation: Any,
        wants_others: bool,
        cap: float | None,
    ) -> Tensor:
        others = torch.zeros_like(hidden, dtype=torch.float32) if wants_others else None
        target_logits, log_odds, rest = implementation.forward(hidden, weight, targets, others, cap)
        logprobs = torch.nn.functional.logsigmoid(-log_odds)
        context.implementation, context.cap = implementation, cap
        context.slopes = chunked.slope(target_logits, cap) if cap else None
        context.save_for_backward(hidden, weight, targets, others, rest, log_odds.sigmoid(), target_logits - logprobs)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, others, rest, miss, log_sum_exp = context.saved_tensors
        implementation, upstream = context.implementation, upstream.contiguous()
        at_target = upstream * miss
        d_hidden = d_weight = None
        if context.needs_input_grad[0]:
            # rest is 0 only where 1 - p is, and then others is 0 too.
            rest = rest.clamp(min=1e-30)
            d_hidden = implementation.hidden_gradient(weight, targets, others, rest, at_target, context.slopes)
        if context.needs_input_grad[1]:
            d_weight = implementation.weight_gradient(
                hidden, weight, targets, log_sum_exp, upstream, at_target, context.cap
            )
        return d_hidden, d_weight, None, None, None, None
