"""Timing and memory on the device that this process uses."""

import functools
import gc
import os
import statistics
import time
from collections.abc import Callable

import cpuinfo
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def device_name() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name(DEVICE)
    threads, instructions = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return f"{cpuinfo.get_cpu_info()['brand_raw']} CPU with {instructions}, {threads} thread{'s' * (threads > 1)}"


def clock() -> float:
    """The time at which all work queued so far has ended."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(call: Callable[[], object], repeats: int, warm_ups: int = 2) -> list[float]:
    seconds = []
    for _ in range(warm_ups + repeats):
        start = clock()
        call()
        seconds.append(clock() - start)
    return seconds[warm_ups:]


def allocated() -> int:
    """Bytes in live tensors on the GPU; 0 on a CPU, where PyTorch keeps no count."""
    return torch.cuda.memory_allocated() if ON_GPU else 0


def reset_peak() -> int:
    """Start a new peak, and return the bytes that it starts from."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    return allocated()


def peak() -> int:
    return torch.cuda.max_memory_allocated() if ON_GPU else 0


def release() -> None:
    """Give back what the last measurement held, so that the next starts as a new process would."""
    gc.collect()
    torch.cuda.empty_cache()


@functools.cache
def matmul_rate(precision: str) -> float:
    """FLOP/s of a large matrix product of random numbers: the ceiling that utilisation is a share of."""
    size = 8192 if ON_GPU else 1024
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPES[precision])
    return 2 * size**3 / statistics.median(time_calls(lambda: left @ right, repeats=20, warm_ups=3))


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    return float((value.detach().float() - reference.detach().float()).norm() / reference.detach().float().norm())
