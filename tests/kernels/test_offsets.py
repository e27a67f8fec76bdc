"""Addresses in tensors of more than 2^31 elements, without the GPU or the memory for them.

Triton's interpreter runs each launch's first and last program with the kernel's own integer types. Loads and stores
only note their addresses, and an offset that has wrapped around lies outside every tensor.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.runtime import interpreter

from pvminer_fast.models.named import MODELS
from tests.kernels.compile_ahead import launches

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU runs tests/gpu instead")
SPACING = 2**44  # bytes between the made-up addresses of two arguments


def last_launches(monkeypatch):
    grids, original = {}, interpreter.InterpretedFunction.__getitem__

    def with_grid(kernel, grid):
        grids[kernel] = grid
        return original(kernel, grid)

    with monkeypatch.context() as patch:
        patch.setattr(triton, "JITFunction", interpreter.InterpretedFunction)
        patch.setattr(interpreter.InterpretedFunction, "__getitem__", with_grid)
        seen = launches(MODELS["llama-3.3-70b"], torch.float16, 80, tokens=2**18 + 256)
    return {kernel: (grids[kernel], arguments, options) for kernel, arguments, options in seen}


def addresses(monkeypatch, kernel, grid, arguments, options):
    """All that the two programs touch, when argument i starts at (i + 1) * SPACING."""
    builder, touched = interpreter.interpreter_builder, []

    def load(pointers, mask, other, dtype):
        touched.append(pointers[np.broadcast_to(mask, pointers.shape)])
        return np.zeros(pointers.shape, dtype)

    def store(pointers, values, mask):
        load(pointers, mask, None, values.dtype)

    def place(index, value):
        start = (index + 1) * SPACING
        return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: start) if torch.is_tensor(value) else value

    with monkeypatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(interpreter._interpreter, "load", load)
        patch.setattr(interpreter._interpreter, "store", store)
        patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, *given: given)
        patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
        ends = iter([(0, 0, 0), (*(size - 1 for size in grid), 0, 0)[:3]])
        patch.setattr(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", next(ends)))
        kernel[(2,)](*map(place, range(len(arguments)), arguments), **options)
    return np.concatenate(touched).astype(np.int64)


def test_programs_stay_inside_their_tensors_past_32_bits(monkeypatch):
    past = set()
    for kernel, (grid, arguments, options) in last_launches(monkeypatch).items():
        owners, offsets = np.divmod(addresses(monkeypatch, kernel, grid, arguments, options), SPACING)
        for owner in np.unique(owners):
            tensor, furthest = arguments[owner - 1], offsets[owners == owner].max()
            assert torch.is_tensor(tensor) and furthest < tensor.nbytes, kernel.__name__
            if furthest // tensor.itemsize >= 2**31:
                past.add(kernel.__name__)
    assert past == {
        "target_logits", "hidden_gradient", "attention", "attention_queries", "attention_keys", "swiglu",
        "swiglu_backward",
    }  # the head's other kernels get a chunk at a time  # fmt: skip
