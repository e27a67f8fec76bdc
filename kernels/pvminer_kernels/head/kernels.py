"""The head's Triton kernels. `sweep.py` launches them on one chunk of rows and vocabulary at a time."""

import triton
import triton.language as tl

from pvminer_kernels.scalars import LOG2_E, cap_slope, capped

_SIZES = ["row_count", "column_count", "first_column", "tile_count"]


@triton.jit
def _logit_tile(
    hidden: tl.tensor, weight: tl.tensor, row_count: int, column_count: int,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's fp32 tile of hidden @ weight.T, its rows, and its place among the column tiles."""
    # Sixteen row tiles advance through the columns together, so that both factors are found in the L2 cache.
    group_programs = 16 * tl.cdiv(column_count, COLUMNS)
    first_tile = tl.program_id(0) // group_programs * 16
    group_height = tl.minimum(tl.cdiv(row_count, ROWS) - first_tile, 16)
    place = tl.program_id(0) % group_programs
    first_row = (first_tile + place % group_height) * ROWS
    tile = place // group_height
    rows = first_row + tl.arange(0, ROWS)

    logits = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TMA:
        for start in range(0, WIDTH, DEPTH):
            left, right = hidden.load([first_row, start]), weight.load([tile * COLUMNS, start])
            logits = tl.dot(left, right.T, logits, input_precision="ieee")
    else:
        depth = tl.arange(0, DEPTH)
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        hidden += (rows % row_count).to(tl.int64)[:, None] * WIDTH + depth[None, :]
        weight += (columns % column_count).to(tl.int64)[None, :] * WIDTH + depth[:, None]
        for start in range(0, WIDTH, DEPTH):
            if WIDTH % DEPTH == 0:
                left, right = tl.load(hidden), tl.load(weight)
            else:
                left = tl.load(hidden, depth[None, :] < WIDTH - start, 0.0)
                right = tl.load(weight, depth[:, None] < WIDTH - start, 0.0)
            logits = tl.dot(left, right, logits, input_precision="ieee")
            hidden += DEPTH
            weight += DEPTH
    return logits, rows, tile


@triton.jit
def _store_tile(
    scratch: tl.tensor, values: tl.tensor, rows: tl.tensor, tile: int, row_count: int, tile_count: int,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    offsets = (rows * tile_count + tile)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(scratch + offsets, values.to(scratch.dtype.element_ty), (rows < row_count)[:, None])


@triton.jit(do_not_specialize=_SIZES)
def exponentials(
    hidden: tl.tensor, weight: tl.tensor, row_count: int, column_count: int, first_column: int, tile_count: int,
    cap: tl.constexpr, targets: tl.tensor, target_logits: tl.tensor,
    scratch: tl.tensor, tile_shifts: tl.tensor, tile_sums: tl.tensor,
    QUANTUM: tl.constexpr, LOWEST: tl.constexpr, HEADROOM: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """exp(logit - target's logit) / 2^shift for the other tokens of one tile, and each row's sum of them.

    The shift keeps the values in range. It moves in coarse, whole steps, so that in bf16 and fp32 it is almost
    always 0, and a tile that does need rescaling is rescaled exactly.
    """
    logits, rows, tile = _logit_tile(hidden, weight, row_count, column_count, WIDTH, DEPTH, TMA, ROWS, COLUMNS)
    inside = rows < row_count
    columns = tl.arange(0, COLUMNS)[None, :]
    target = tl.load(targets + rows, inside, 0).to(tl.int32) - first_column - tile * COLUMNS
    target_logit = tl.load(target_logits + rows, inside, 0.0)
    is_other = (columns != target[:, None]) & (columns < column_count - tile * COLUMNS)
    logits = tl.where(is_other, capped(logits, cap) - target_logit[:, None], float("-inf"))
    shift = tl.floor(tl.maximum(tl.max(logits, 1) * LOG2_E, LOWEST) / QUANTUM) * QUANTUM - HEADROOM
    values = tl.exp2(logits * LOG2_E - shift[:, None])
    tl.store(tile_shifts + rows * tile_count + tile, shift, inside)
    tl.store(tile_sums + rows * tile_count + tile, tl.sum(values, 1), inside)
    if scratch is not None:
        if cap is not None:
            values *= cap_slope(logits + target_logit[:, None], cap)
        _store_tile(scratch, values, rows, tile, row_count, tile_count, COLUMNS)


@triton.jit(do_not_specialize=["column_count", "tile_count"])
def merge_tiles(
    scratch: tl.tensor, tile_shifts: tl.tensor, tile_sums: tl.tensor, shifts: tl.tensor, rests: tl.tensor,
    others: tl.tensor, column_count: int, tile_count: int,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, LINE: tl.constexpr,
) -> None:  # fmt: skip
    """One step of the online softmax for one row: bring its tiles, `rest` and `others` to their largest shift."""
    row = tl.program_id(0)
    line = tl.arange(0, LINE)
    tile_shifts += row * tile_count
    tile_sums += row * tile_count
    used = tl.cdiv(column_count, COLUMNS)
    before = tl.load(shifts + row)
    shift, lowest, rest = before, before, tl.load(rests + row)
    for start in range(0, used, LINE):
        own = tl.load(tile_shifts + start + line, start + line < used, before)
        sums = tl.load(tile_sums + start + line, start + line < used, 0.0)
        raised = tl.maximum(shift, tl.max(own))
        rest = rest * tl.exp2(shift - raised) + tl.sum(sums * tl.exp2(own - raised))
        shift, lowest = raised, tl.minimum(lowest, tl.min(own))
    tl.store(shifts + row, shift)
    tl.store(rests + row, rest)

    if scratch is not None:  # noqa: SIM102 (the first test is made when compiling)
        if lowest != shift:
            others += row * WIDTH
            for start in range(0, WIDTH, LINE):
                place = start + line
                rescaled = tl.load(others + place, place < WIDTH) * tl.exp2(before - shift)
                tl.store(others + place, rescaled, place < WIDTH)
            scratch += row * tile_count * COLUMNS
            for start in range(0, column_count, LINE):
                place = start + line
                inside = place < used * COLUMNS
                factor = tl.exp2(tl.load(tile_shifts + place // COLUMNS, inside, shift) - shift)
                rescaled = tl.load(scratch + place, inside).to(tl.float32) * factor
                tl.store(scratch + place, rescaled.to(scratch.dtype.element_ty), inside)


@triton.jit(do_not_specialize=_SIZES)
def logit_gradients(
    hidden: tl.tensor, weight: tl.tensor, row_count: int, column_count: int, first_column: int, tile_count: int,
    cap: tl.constexpr, targets: tl.tensor, log_sum_exp: tl.tensor, upstream: tl.tensor, at_target: tl.tensor,
    scratch: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Recompute one tile and turn it into the gradient of its logits."""
    logits, rows, tile = _logit_tile(hidden, weight, row_count, column_count, WIDTH, DEPTH, TMA, ROWS, COLUMNS)
    inside = rows < row_count
    target = tl.load(targets + rows, inside, 0).to(tl.int32) - first_column - tile * COLUMNS
    logits = capped(logits, cap)
    probabilities = tl.exp2((logits - tl.load(log_sum_exp + rows, inside, 0.0)[:, None]) * LOG2_E)
    values = tl.where(
        tl.arange(0, COLUMNS)[None, :] == target[:, None],
        tl.load(at_target + rows, inside, 0.0)[:, None],
        probabilities * -tl.load(upstream + rows, inside, 0.0)[:, None],
    )
    if cap is not None:
        values *= cap_slope(logits, cap)
    _store_tile(scratch, values, rows, tile, row_count, tile_count, COLUMNS)


@triton.jit
def target_logits(
    hidden: tl.tensor, weight: tl.tensor, targets: tl.tensor, result: tl.tensor, cap: tl.constexpr,
    WIDTH: tl.constexpr, LINE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    hidden += row * WIDTH
    weight += tl.load(targets + row) * WIDTH
    total = tl.zeros((LINE,), tl.float32)
    for start in range(0, WIDTH, LINE):
        place = start + tl.arange(0, LINE)
        state = tl.load(hidden + place, place < WIDTH, 0.0).to(tl.float32)
        total += state * tl.load(weight + place, place < WIDTH, 0.0).to(tl.float32)
    tl.store(result + row, capped(tl.sum(total), cap))


@triton.jit
def hidden_gradient(
    weight: tl.tensor, targets: tl.tensor, others: tl.tensor, rests: tl.tensor, at_target: tl.tensor, slopes: tl.tensor,
    result: tl.tensor, WIDTH: tl.constexpr, LINE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight += tl.load(targets + row) * WIDTH
    rest, factor = tl.load(rests + row), tl.load(at_target + row)
    slope = 1.0 if slopes is None else tl.load(slopes + row)
    for start in range(0, WIDTH, LINE):
        place = start + tl.arange(0, LINE)
        mean_other = tl.load(others + row * WIDTH + place, place < WIDTH) / rest
        gradient = factor * (slope * tl.load(weight + place, place < WIDTH).to(tl.float32) - mean_other)
        tl.store(result + row * WIDTH + place, gradient.to(result.dtype.element_ty), place < WIDTH)
