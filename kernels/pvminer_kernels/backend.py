"""Where work runs: on the Triton kernels or their PyTorch twins, and on which device."""

from contextlib import AbstractContextManager
from typing import Literal

import torch
import triton
from torch import Tensor

from pvminer_kernels.sizes import CPU_RUN, GPU_RUN

Backend = Literal["auto", "triton", "torch"]


def uses_triton(backend: Backend, like: Tensor) -> bool:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "torch" or (backend == "auto" and not like.is_cuda):
        return False
    if like.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"the Triton kernels take fp32, fp16 or bf16, not {like.dtype}; use backend='torch'")
    if like.is_cpu and not triton.knobs.runtime.interpret:
        raise ValueError("Triton needs a GPU, or TRITON_INTERPRET=1 set before it is imported")
    if triton.knobs.runtime.interpret and like.dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bf16 wrongly; use fp32 or fp16")
    return True


def launching_on(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever holds its tensors. In backward, autograd selects the right one."""
    return torch.cuda.device_of(tensor)


def send(values: object, device: torch.device) -> Tensor:
    """Copy an array or a CPU tensor to the device, without making the host wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def row_runs(matrix: Tensor) -> list[slice]:
    """Its rows in runs whose temporaries stay in a CPU's cache, and are small beside a GPU's memory."""
    step = max(1, (GPU_RUN if matrix.is_cuda else CPU_RUN) // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]
