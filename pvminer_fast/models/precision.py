"""What `precision: auto` means on this hardware."""

import torch

from pvminer_kernels.torch_private import cpu_has_bf16


def choose_dtype(precision: str, device: torch.device, kernels: str = "auto") -> torch.dtype:
    """`auto` is bf16 where the hardware has instructions for it; without them it is several times slower than fp32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = kernels != "triton" and cpu_has_bf16()  # the interpreter has no bf16
    return torch.bfloat16 if native else torch.float32
