"""The fused head, tree attention and fused LoRA blocks, each in Triton and in PyTorch. See docs/kernels.md."""

from pvminer_kernels.attention import TreeLayout, tree_attention
from pvminer_kernels.backend import Backend
from pvminer_kernels.head import AnswerScores, score_answers, token_logprobs
from pvminer_kernels.lora import lora_mlp, lora_projections

__all__ = [
    "AnswerScores",
    "Backend",
    "TreeLayout",
    "lora_mlp",
    "lora_projections",
    "score_answers",
    "token_logprobs",
    "tree_attention",
]
