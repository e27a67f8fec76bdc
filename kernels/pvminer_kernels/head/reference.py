"""The head as its definition reads, on full logits."""

import torch
from torch import Tensor


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None) -> Tensor:
    logits = (hidden @ weight.T).to(torch.promote_types(hidden.dtype, torch.float32))
    logits = cap * torch.tanh(logits / cap) if cap else logits
    return logits.log_softmax(-1).gather(1, targets[:, None]).squeeze(1)


def answer_sums(
    logprobs: Tensor, edges: Tensor, offsets: Tensor, role_weights: Tensor, gate_weights: Tensor, log_threshold: float
) -> tuple[Tensor, ...]:
    """The fields of `AnswerScores`, in order."""
    scored = logprobs[edges]
    gate = gate_weights * (scored.detach() < log_threshold)
    terms = torch.stack([role_weights * scored, -gate * scored, gate, scored, gate > 0])
    # Differences of running sums are exact enough in float64.
    running = torch.nn.functional.pad(terms.double().cumsum(1), (1, 0))
    return running[:, offsets].diff().to(logprobs.dtype).unbind()
