"""Counting, on a CPU, the places where the host would wait for a GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from pvminer_kernels.attention import layout

_READS = ("item", "tolist", "nonzero", "numpy", "__bool__", "__int__", "__float__")


class _Stream:
    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.synchronize = synchronize

    def wait_stream(self, other: object) -> None:
        """On a GPU this orders kernels, and the host goes on."""


@contextmanager
def counting_waits() -> Iterator[list[str]]:
    """Yield a list that gains the caller's name for each read of a tensor's value and each wait for a stream.

    DeepSpeed engines made inside take the branches that they would take on a GPU.
    """
    waits: list[str] = []

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            caller = sys._getframe(1).f_code
            if caller.co_filename != layout.__file__:  # its tensors are on the host in any case
                waits.append(caller.co_qualname)
            return function(*arguments, **keywords)

        return call

    wait, initialize = counted(lambda *_: None), deepspeed.initialize

    def with_stream(**arguments: Any) -> Any:
        engine, *rest = initialize(**arguments)
        engine.optimizer.reduce_and_partition_stream = _Stream(wait)
        as_on_a_gpu = patch.multiple(
            get_accelerator(),
            resolves_data_dependency=lambda: False,
            current_stream=lambda: _Stream(wait),
            default_stream=lambda: _Stream(wait),
            synchronize=wait,
        )
        stack.enter_context(as_on_a_gpu)
        return engine, *rest

    with ExitStack() as stack:
        stack.enter_context(patch.object(deepspeed, "initialize", with_stream))
        for name in _READS:
            stack.enter_context(patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name))))
        yield waits
