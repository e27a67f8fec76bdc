"""Functions of single values that several Triton kernels use."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def capped(values: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """cap tanh(values / cap), unless `cap` is None. Annotated as a float, a None would be compiled as a number."""
    if cap is not None:
        values = cap - 2 * cap / (1 + tl.exp2(tl.minimum(values * (2 * LOG2_E / cap), 100.0)))
    return values


@triton.jit
def cap_slope(result: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """The derivative of `capped`, from its result. It is 0 where that was masked to minus infinity."""
    return tl.maximum(1 - result * result * (1 / (cap * cap)), 0.0)
