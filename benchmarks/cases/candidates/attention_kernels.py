"""The candidates' Triton kernels. A descriptor reads [tokens, heads x SIZE] through TMA, with zeros past its end."""

import triton
import triton.language as tl

from pvminer_kernels.attention.kernels import load_tile, query_tile, softmax_step, store_tile
from pvminer_kernels.scalars import LOG2_E


@triton.jit(do_not_specialize=["count", "size"])
def tma_forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, log_sum_exp: tl.tensor, scale: float,
    visits: tl.tensor, seen_from: tl.tensor, seen_to: tl.tensor, count: int, size: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    key_column = head // (HEADS // KEY_HEADS) * SIZE
    start, visits = query_tile(visits, count, size, ROWS, COLUMNS)
    rows = start + tl.arange(0, ROWS)
    queries = query.load([start, head * SIZE])
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(visits + masked)):
            at = tl.load(visits + 2 + step) if masked else step * COLUMNS
            scores = tl.dot(queries, key.load([at, key_column]).T, input_precision="ieee")
            if masked:
                columns = at + tl.arange(0, COLUMNS)
                seen = tl.load(seen_from + columns, columns < size, 0)[None, :] <= rows[:, None]
                seen &= rows[:, None] < tl.load(seen_to + columns, columns < size, 0)[None, :]
                scores = tl.where(seen, scores, float("-inf"))
            peak, mass, total = softmax_step(scores, value.load([at, key_column]), scale * LOG2_E, peak, mass, total)
    mass = tl.where(rows < count, mass, 1.0)
    store_tile(output + head * SIZE, total * (1 / mass)[:, None], start, count, HEADS)
    tl.store(log_sum_exp + head * count + rows, (peak + tl.log2(mass)) / LOG2_E, rows < count)


@triton.jit(do_not_specialize=["count"])
def prepare_backward(
    upstream: tl.tensor, output: tl.tensor, deltas: tl.tensor, d_query: tl.tensor, count: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    head, start = tl.program_id(0), tl.program_id(1) * ROWS
    rows = start + tl.arange(0, ROWS)
    d_outputs = load_tile(upstream + head * SIZE, start, count, ROWS, HEADS, SIZE, True).to(tl.float32)
    outputs = load_tile(output + head * SIZE, start, count, ROWS, HEADS, SIZE, True)
    tl.store(deltas + head * count + rows, tl.sum(outputs * d_outputs, 1), rows < count)
    store_tile(d_query + head * SIZE, tl.zeros((ROWS, SIZE), tl.float32), start, count, HEADS)


@triton.jit(do_not_specialize=["count", "size"])
def one_backward(
    query: tl.tensor, upstream: tl.tensor, key: tl.tensor, value: tl.tensor, log_sum_exp: tl.tensor, deltas: tl.tensor,
    scale: float, d_query: tl.tensor, d_key: tl.tensor, d_value: tl.tensor,
    seen_from: tl.tensor, seen_to: tl.tensor, count: int, size: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Five products for each pair of tiles, where two kernels take seven."""
    head, start = tl.program_id(0), tl.program_id(1) * COLUMNS
    columns, key_column = start + tl.arange(0, COLUMNS), head // (HEADS // KEY_HEADS) * SIZE
    keys = load_tile(key + key_column, start, size, COLUMNS, KEY_HEADS, SIZE, True)
    values = load_tile(value + key_column, start, size, COLUMNS, KEY_HEADS, SIZE, True)
    firsts, ends = tl.load(seen_from + columns, columns < size, count), tl.load(seen_to + columns, columns < size, 0)
    d_keys, d_values = tl.zeros((COLUMNS, SIZE), tl.float32), tl.zeros((COLUMNS, SIZE), tl.float32)
    for at in range(tl.min(firsts), tl.max(ends), ROWS):
        rows = at + tl.arange(0, ROWS)
        queries, d_outputs = query.load([at, head * SIZE]), upstream.load([at, head * SIZE])
        normaliser = tl.load(log_sum_exp + head * count + rows, rows < count, 0.0) * LOG2_E
        weights = tl.exp2(tl.dot(keys, queries.T, input_precision="ieee") * (scale * LOG2_E) - normaliser[None, :])
        weights = tl.where((firsts[:, None] <= rows[None, :]) & (rows[None, :] < ends[:, None]), weights, 0.0)
        d_values = tl.dot(weights.to(values.dtype), d_outputs, d_values, input_precision="ieee")
        delta = tl.load(deltas + head * count + rows, rows < count, 0.0)
        d_scores = (weights * (tl.dot(values, d_outputs.T, input_precision="ieee") - delta[None, :])).to(keys.dtype)
        d_keys = tl.dot(d_scores, queries, d_keys, input_precision="ieee")
        places = rows[:, None] * (HEADS * SIZE) + head * SIZE + tl.arange(0, SIZE)[None, :]
        d_queries = tl.dot(d_scores.T, keys, input_precision="ieee") * scale
        tl.atomic_add(d_query + places, d_queries, rows[:, None] < count, sem="relaxed")
    store_tile(d_key + head * SIZE, d_keys * scale, start, size, HEADS)
    store_tile(d_value + head * SIZE, d_values, start, size, HEADS)
