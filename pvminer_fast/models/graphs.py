"""Recording CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from pvminer_kernels.probe import Outcome

Action = Callable[[], object]


class Recording:
    """Graphs to replay in turn, with any calls that had to stay outside them in between."""

    def __init__(self) -> None:
        self.actions: list[Action] = []

    def replay(self) -> None:
        for action in self.actions:
            action()


class GraphPool:
    """Its graphs share their memory, so the output of one must be used before another is replayed."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._open: tuple[Recording, torch.cuda.CUDAGraph] | None = None

    def record[T](self, work: Callable[[], T]) -> tuple[Recording, T]:
        """Not with `torch.cuda.graph`, which empties the allocator's cache each time."""
        recording = Recording()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._begin(recording)
            try:
                return recording, work()
            finally:
                self._end()

    def outside(self, action: Action) -> None:
        """Call `action`, or while recording, have each replay call it at this point.

        A collective inside a graph would oblige all ranks to record and replay at the same steps.
        """
        if self._open is None:
            action()
            return
        recording = self._end()
        recording.actions.append(action)
        self._begin(recording)

    def _begin(self, recording: Recording) -> None:
        self._open = recording, (graph := torch.cuda.CUDAGraph())
        # Relaxed, as NCCL's watchdog thread goes on, and autograd's thread may end what this one began.
        graph.capture_begin(self._pool, capture_error_mode="relaxed")

    def _end(self) -> Recording:
        assert self._open
        (recording, graph), self._open = self._open, None
        graph.capture_end()
        recording.actions.append(graph.replay)
        return recording


def probe_pauses() -> Outcome:
    """Whether a forward and a backward pass, each with a call outside its graphs, replay to the right gradient."""
    pool, inputs, relay = GraphPool(), torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    leaf = inputs.detach().requires_grad_()

    def doubled_outside(values: Tensor) -> Tensor:
        relay.copy_(values.detach())
        pool.outside(lambda: relay.mul_(2))
        return relay.clone()

    def forward() -> Tensor:
        product = leaf * doubled_outside(leaf)
        product.register_hook(doubled_outside)
        return product.sum()

    torch.autograd.grad(forward(), leaf)  # a kernel's first launch cannot be recorded
    first, loss = pool.record(forward)
    second, gradient = pool.record(lambda: torch.autograd.grad(loss, leaf)[0])
    inputs.fill_(3)
    first.replay()
    second.replay()
    return Outcome((gradient - 12).abs().max().item(), 0)
