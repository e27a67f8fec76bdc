"""The fused head, tree attention, fused LoRA blocks and decoding, in Triton and in PyTorch. See docs/kernels.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pvminer_kernels.attention import TreeLayout as TreeLayout
    from pvminer_kernels.attention import tree_attention as tree_attention
    from pvminer_kernels.backend import Backend as Backend
    from pvminer_kernels.choice import choose_tokens as choose_tokens
    from pvminer_kernels.head import AnswerScores as AnswerScores
    from pvminer_kernels.head import score_answers as score_answers
    from pvminer_kernels.head import token_logprobs as token_logprobs
    from pvminer_kernels.lora import lora_mlp as lora_mlp
    from pvminer_kernels.lora import lora_projections as lora_projections
    from pvminer_kernels.paged import PagedLayout as PagedLayout
    from pvminer_kernels.paged import Segment as Segment
    from pvminer_kernels.paged import paged_attention as paged_attention
    from pvminer_kernels.recurrence import RecurrenceLayout as RecurrenceLayout
    from pvminer_kernels.recurrence import gated_delta as gated_delta
    from pvminer_kernels.recurrence import tree_convolution as tree_convolution

_MODULES = {
    "attention": ("TreeLayout", "tree_attention"),
    "backend": ("Backend",),
    "choice": ("choose_tokens",),
    "head": ("AnswerScores", "score_answers", "token_logprobs"),
    "lora": ("lora_mlp", "lora_projections"),
    "paged": ("PagedLayout", "Segment", "paged_attention"),
    "recurrence": ("RecurrenceLayout", "gated_delta", "tree_convolution"),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    """torch is imported with the first kernel, so that `sizes` can be read without it."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
