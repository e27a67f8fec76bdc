"""What `precision: auto` means on this hardware."""

import torch


def choose_dtype(precision: str, device: torch.device, kernels: str = "auto") -> torch.dtype:
    """`auto` is bf16 where the hardware has instructions for it; without them it is several times slower than fp32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = kernels != "triton" and torch.cpu._is_avx512_bf16_supported()  # the interpreter has no bf16
    return torch.bfloat16 if native else torch.float32
