"""SwiGLU, or its twin with GELU, with the MLP's adapters applied inside it, in Triton.

The MLP's inner tensors are the widest in the model, and each separate rank-16 product would read or write one of them
again. `gate`, `up` and `d_inner` are the frozen products [tokens, WIDTH]; `low` [tokens, 2 RANK] is the input times the
A of gate and up; `d_low` [tokens, RANK] is the upstream gradient times the B of down.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pvminer_kernels.tiles import tiles_for

MAX_RANK = 64
BACKWARD_ROWS = 512  # tokens that one program adds into its share of the adapters' gradients


@triton.jit
def _thin(
    matrix: tl.tensor, rows: tl.tensor, limit: int, STRIDE: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    ranks = tl.arange(0, PADDED)[None, :]
    return tl.load(matrix + rows[:, None] * STRIDE + ranks, (rows[:, None] < limit) & (ranks < RANK), 0.0)


@triton.jit
def _plus_product(tile: tl.tensor, inside: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.load(tile, inside, 0.0).to(tl.float32) + tl.dot(left, right.T, input_precision="ieee")


@triton.jit
def _argument(gates: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both activations are x sigmoid(z), as 1 + tanh(u) = 2 sigmoid(2u). This is z, and its derivative."""
    if GELU:
        cubic = 0.044715 * gates * gates
        return 1.5957691216057308 * gates * (1 + cubic), 1.5957691216057308 * (1 + 3 * cubic)
    else:
        return gates, 1.0


@triton.jit(do_not_specialize=["count"])
def swiglu(
    gate: tl.tensor, up: tl.tensor, low: tl.tensor, b_gate: tl.tensor, b_up: tl.tensor, inner: tl.tensor, count: int,
    WIDTH: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
    low_gate = _thin(low, rows, count, 2 * RANK, RANK, PADDED)
    low_up = _thin(low + RANK, rows, count, 2 * RANK, RANK, PADDED)
    gates = _plus_product(gate + offsets, inside, low_gate, _thin(b_gate, columns, WIDTH, RANK, RANK, PADDED))
    ups = _plus_product(up + offsets, inside, low_up, _thin(b_up, columns, WIDTH, RANK, RANK, PADDED))
    argument, _ = _argument(gates, GELU)
    tl.store(inner + offsets, (gates * tl.sigmoid(argument) * ups).to(inner.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def swiglu_backward(
    gate: tl.tensor, up: tl.tensor, low: tl.tensor, b_gate: tl.tensor, b_up: tl.tensor, d_inner: tl.tensor,
    d_low: tl.tensor, a_out: tl.tensor, d_up: tl.tensor, shares: tl.tensor, count: int, RUN: tl.constexpr,
    STAGES: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites `d_inner` with the gate's gradient. Tiles are [columns, tokens], so that sums run over tokens."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, PADDED)[None, :]
    thin_inside = (columns[:, None] < WIDTH) & (ranks < RANK)
    own_gate = _thin(b_gate, columns, WIDTH, RANK, RANK, PADDED)
    own_up = _thin(b_up, columns, WIDTH, RANK, RANK, PADDED)
    own_out = tl.load(a_out + ranks * WIDTH + columns[:, None], thin_inside, 0.0)
    d_b_gate = tl.zeros((COLUMNS, PADDED), tl.float32)
    d_b_up, d_a_out = d_b_gate, d_b_gate

    first = tl.program_id(1) * RUN
    for start in tl.range(first, tl.minimum(first + RUN, count), ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        offsets = rows.to(tl.int64)[None, :] * WIDTH + columns[:, None]
        inside = (rows[None, :] < count) & (columns[:, None] < WIDTH)
        low_gate = _thin(low, rows, count, 2 * RANK, RANK, PADDED)
        low_up = _thin(low + RANK, rows, count, 2 * RANK, RANK, PADDED)
        d_lows = _thin(d_low, rows, count, RANK, RANK, PADDED)
        gates = _plus_product(gate + offsets, inside, own_gate, low_gate)
        ups = _plus_product(up + offsets, inside, own_up, low_up)
        d_inners = _plus_product(d_inner + offsets, inside, own_out, d_lows)

        argument, slope = _argument(gates, GELU)
        sigmoid = tl.sigmoid(argument)
        opened = gates * sigmoid
        d_gates = (d_inners * ups * (sigmoid + opened * (1 - sigmoid) * slope)).to(d_lows.dtype)
        d_ups = (d_inners * opened).to(d_lows.dtype)
        tl.store(d_inner + offsets, d_gates, inside)
        tl.store(d_up + offsets, d_ups, inside)
        d_b_gate = tl.dot(d_gates, low_gate, d_b_gate, input_precision="ieee")
        d_b_up = tl.dot(d_ups, low_up, d_b_up, input_precision="ieee")
        d_a_out = tl.dot((opened * ups).to(d_lows.dtype), d_lows, d_a_out, input_precision="ieee")

    shares += tl.program_id(1).to(tl.int64) * (3 * WIDTH * RANK) + columns[:, None] * RANK + ranks
    tl.store(shares, d_b_gate, thin_inside)
    tl.store(shares + WIDTH * RANK, d_b_up, thin_inside)
    tl.store(shares + 2 * WIDTH * RANK, d_a_out, thin_inside)


def _sizes(b: Tensor) -> tuple[int, int, int]:
    width, rank = b.shape
    return width, rank, max(16, triton.next_power_of_2(rank))


def forward(gate: Tensor, up: Tensor, low: Tensor, b_gate: Tensor, b_up: Tensor, gelu: bool) -> Tensor:
    tiles, inner = tiles_for("swiglu", gate), torch.empty_like(gate)
    grid = triton.cdiv(gate.shape[1], tiles.columns), triton.cdiv(len(gate), tiles.rows)
    swiglu[grid](gate, up, low, b_gate, b_up, inner, len(gate), *_sizes(b_gate), gelu, **tiles.arguments)
    return inner


def backward(
    gate: Tensor,
    up: Tensor,
    low: Tensor,
    b_gate: Tensor,
    b_up: Tensor,
    d_inner: Tensor,
    d_low: Tensor,
    a_out: Tensor,
    gelu: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of gate, up, their two B, and the A of down."""
    tiles, d_up = tiles_for("swiglu_backward", gate), torch.empty_like(up)
    grid = triton.cdiv(gate.shape[1], tiles.columns), triton.cdiv(len(gate), BACKWARD_ROWS)
    shares = gate.new_empty(grid[1], 3, *b_gate.shape, dtype=torch.float32)
    swiglu_backward[grid](
        gate, up, low, b_gate, b_up, d_inner, d_low, a_out, d_up, shares, len(gate), BACKWARD_ROWS, tiles.stages,
        *_sizes(b_gate), gelu, **tiles.arguments,
    )  # fmt: skip
    d_b_gate, d_b_up, d_a_out = shares.sum(0).to(gate.dtype)
    return d_inner, d_up, d_b_gate, d_b_up, d_a_out.T
