"""The start-up probes on their own, at the shapes of a real model."""

from collections.abc import Iterator

import torch

from pvminer_fast.config import DEFAULT_RANK
from pvminer_fast.models.kernel_choice import Kernels, checks, decoding_checks, flash_attn_check, run_check
from pvminer_fast.models.named import MODELS
from pvminer_fast.models.precision import choose_dtype
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks
from pvminer_kernels.probe import Probe

_FOR_THE_INTERPRETER = ModelShape(1, 96, 160, 2, 1, 32, 300, tied=True, qkv_bias=False)


def describe_device() -> str:
    if ranks.device().type == "cpu":
        return "CPU; the Triton kernels are checked in the interpreter, and training uses PyTorch's"
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()} (sm{major}{minor}), CUDA {torch.version.cuda}"


def diagnose() -> Iterator[tuple[str, bool, bool, str]]:
    """For each kernel: its name, whether a job needs it, whether it passed, and what was seen."""
    device = ranks.device()
    probe = Probe(device, choose_dtype("auto", device, "triton"))
    shape = MODELS["qwen2.5-1.5b"] if device.type == "cuda" else _FOR_THE_INTERPRETER
    kernels = Kernels("triton", "triton", "triton")
    training = checks(kernels, probe, shape, DEFAULT_RANK) | checks(kernels, probe, shape, None)
    for name, check in (training | decoding_checks(probe, shape)).items():
        yield name, True, *run_check(check)
    if optional := flash_attn_check(probe, shape):
        yield "flash-attn on the trunk", False, *run_check(optional)
