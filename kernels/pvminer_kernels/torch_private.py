"""Every private name of PyTorch that we use. tests/test_private_names.py fails when one changes."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not make the host wait for the device."""
    torch._assert_async(condition, message)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool = False, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The fused kernel behind `scaled_dot_product_attention`, with the log-sum-exp. It crashes on keys of length 0."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, is_causal=causal, attn_mask=mask, scale=scale)


def cpu_attention_backward(*tensors: Tensor, scale: float, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Of the upstream gradient, the query, key and value, the output and its log-sum-exp."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(*tensors, 0.0, False, attn_mask=mask, scale=scale)
