"""One level of decoding attention, in Triton. A program takes all the query heads of a key head, so it reads keys once.

Queries are contiguous [tokens, HEADS, SIZE], and keys and values [KEY_HEADS, capacity, SIZE]. The online
softmax goes on from the levels before, whose results are in `output` and `log_sum_exp`.
"""

import triton
import triton.language as tl

from pvminer_kernels.attention.kernels import softmax_step
from pvminer_kernels.scalars import LOG2_E, capped


@triton.jit
def _within(rows: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return rows[:, None] if SIZE == WIDTH else rows[:, None] & (tl.arange(0, WIDTH) < SIZE)[None, :]


@triton.jit(do_not_specialize=["capacity", "level", "count"])
def paged_attention(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, log_sum_exp: tl.tensor, scale: float,
    cap: tl.constexpr, sinks: tl.tensor,
    positions: tl.tensor, tiles: tl.tensor, pages: tl.tensor, capacity: int, level: int, count: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles + (level * count + tl.program_id(0)) * 6
    rows, stop = tl.load(tile) + tl.arange(0, ROWS), tl.load(tile + 1)
    if stop == 0:
        return
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    pages += tl.load(tile + 2)
    inside, dimensions = rows < stop, tl.arange(0, WIDTH)[None, :]
    last_seen = tl.load(positions + rows // GROUP, inside, 0) - tl.load(tile + 3)
    whole, seen = tl.load(tile + 4), tl.load(tile + 5)
    # The keys from `begin` to `clear` are on the window's edge, and those from `whole` on need the causal mask.
    begin, clear = 0, 0
    if WINDOW is not None:
        begin = tl.minimum(tl.maximum(tl.min(tl.where(inside, last_seen, 2**30)) - WINDOW + 1, 0), whole)
        begin = begin // COLUMNS * COLUMNS
        clear = tl.maximum(tl.max(tl.where(inside, last_seen, 0)) - WINDOW + 1, 0)
        clear = tl.minimum(tl.cdiv(clear, COLUMNS) * COLUMNS, whole)
    heads = rows // GROUP * HEADS + tl.program_id(1) * GROUP + rows % GROUP
    offsets = heads[:, None] * SIZE + dimensions
    queries = tl.load(query + offsets, _within(inside, SIZE, WIDTH), 0.0)
    scale *= LOG2_E

    resumed = rows < tl.where(level > 0, stop, 0)
    total = tl.load(output + offsets, _within(resumed, SIZE, WIDTH), 0.0).to(tl.float32)
    unseen = -1e30 if sinks is None else tl.load(sinks + heads % HEADS).to(tl.float32)
    peak = tl.load(log_sum_exp + heads, resumed, unseen) * LOG2_E
    mass = tl.full((ROWS,), 1.0, tl.float32)
    first_slot = tl.program_id(1).to(tl.int64) * capacity
    in_tile = tl.arange(0, COLUMNS)[:, None] * SIZE + dimensions
    for masked in tl.static_range(2):
        for step in range(whole - (clear - begin) if masked else clear, seen if masked else whole, COLUMNS):
            start = step
            if masked and WINDOW is not None:
                start = tl.where(step < whole, step - whole + clear, step)
            at = (first_slot + tl.load(pages + start // PAGE) * PAGE + start % PAGE) * SIZE
            columns = start + tl.arange(0, COLUMNS)
            if masked or SIZE != WIDTH:
                held = _within(columns < seen, SIZE, WIDTH)
                keys, values = tl.load(key + at + in_tile, held, 0.0), tl.load(value + at + in_tile, held, 0.0)
            else:
                keys, values = tl.load(key + at + in_tile), tl.load(value + at + in_tile)
            scores = capped(tl.dot(queries, keys.T, input_precision="ieee"), cap)
            if masked:
                scores = tl.where(columns[None, :] <= tl.minimum(last_seen, seen - 1)[:, None], scores, float("-inf"))
            if masked and WINDOW is not None:
                scores = tl.where(columns[None, :] > last_seen[:, None] - WINDOW, scores, float("-inf"))
            peak, mass, total = softmax_step(scores, values, scale, peak, mass, total)
    tl.store(output + offsets, (total * (1 / mass)[:, None]).to(output.dtype.element_ty), _within(inside, SIZE, WIDTH))
    tl.store(log_sum_exp + heads, (peak + tl.log2(mass)) / LOG2_E, inside)
