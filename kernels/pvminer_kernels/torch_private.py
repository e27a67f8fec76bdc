"""Every private name of PyTorch that we use. tests/test_private_names.py fails when one changes."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not make the host wait for the device."""
    torch._assert_async(condition, message)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """The fused kernel behind `scaled_dot_product_attention`, with the log-sum-exp. It crashes on keys of length 0."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=causal, scale=scale)
