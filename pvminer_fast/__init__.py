"""PVminerLLM2 training for structured extraction from patient text. docs/api.md describes these functions.

Each imports what it needs when it is called, so that importing the package costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pvminer_fast.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from pvminer_kernels import Backend

__all__ = ["UserError", "answer_logprobs"]


def answer_logprobs(
    model: Any, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]], *, backend: Backend = "auto"
) -> list[Tensor]:
    """For each answer, the differentiable fp32 log-prob of each of its tokens after its prompt.

    `model` is a transformers or PEFT model. Tokens that the sequences share are computed once, and no logits are kept.
    Raises `UserError` where that would not give the model's own result.
    """
    from pvminer_fast.batching import logprobs

    return logprobs.answer_logprobs(model, prompts, answers, backend)
