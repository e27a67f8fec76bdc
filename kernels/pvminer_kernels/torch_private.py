"""Every private name of PyTorch that we use. tests/test_private_names.py fails when one changes."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not make the host wait for the device."""
    torch._assert_async(condition, message)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
