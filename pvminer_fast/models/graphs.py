"""Recording CUDA graphs, and the few sizes that their inputs are padded to."""

from collections.abc import Callable
from typing import Any

import torch


def padded_size(size: int, least: int, steps: int) -> int:
    """Rounded up to a multiple of `least`, and to one of `steps` sizes between a power of two and the next."""
    return size + -size % max(least, 2 ** (size.bit_length() - 1) // steps)


class GraphPool:
    """Its graphs share their memory, so the output of one must be used before another is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record[T](self, work: Callable[[], T]) -> tuple[Any, T]:
        """Not with `torch.cuda.graph`, which empties the allocator's cache each time."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="relaxed")  # NCCL's watchdog thread goes on
            try:
                return graph, work()
            finally:
                graph.capture_end()
