"""What this hardware offers: the precision that `auto` means, and free memory."""

import psutil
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


def free_memory(device: torch.device) -> float:
    """In bytes. Of the host's, we take half."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return 0.5 * psutil.virtual_memory().available
