"""Flash attention over a tree, in Triton. Each program has one query head and visits only the tiles that it can see.

Tensors are contiguous [tokens, heads, SIZE], of `count` queries and `size` keys; `log_sum_exp` and `deltas` are
[heads, queries]. Keys before `first` have been handled by a trunk kernel, whose results are in `output`, `log_sum_exp`
and `d_query`. `depths` and `horizons` are None without a window. `cap` bounds the scores before they are scaled.
"""

import triton
import triton.language as tl

from pvminer_kernels.scalars import LOG2_E, cap_slope, capped

_SIZES = ["count", "size", "first"]


@triton.jit
def _pointers(
    tensor: tl.tensor, start: int, LENGTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[LENGTH, SIZE] from token `start`, for a tensor already advanced to its head."""
    offsets = tl.arange(0, LENGTH)[:, None] * (HEADS * SIZE) + tl.arange(0, SIZE)[None, :]
    return tensor + tl.cast(start, tl.int64) * (HEADS * SIZE) + offsets


@triton.jit
def load_tile(
    tensor: tl.tensor, start: int, count: int,
    LENGTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers = _pointers(tensor, start, LENGTH, HEADS, SIZE)
    return tl.load(pointers, tl.arange(0, LENGTH)[:, None] < count - start, 0.0) if MASKED else tl.load(pointers)


@triton.jit
def store_tile(tensor: tl.tensor, values: tl.tensor, start: int, count: int, HEADS: tl.constexpr) -> None:
    inside = tl.arange(0, values.shape[0])[:, None] < count - start
    pointers = _pointers(tensor, start, values.shape[0], HEADS, values.shape[1])
    tl.store(pointers, values.to(tensor.dtype.element_ty), inside)


@triton.jit
def _key_tile(
    queries: tl.tensor, rows: tl.tensor, key: tl.tensor, value: tl.tensor, seen_from: tl.tensor, seen_to: tl.tensor,
    own_depths: tl.tensor, horizons: tl.tensor, start: int, size: int, cap: tl.constexpr,
    KEY_HEADS: tl.constexpr, COLUMNS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The unscaled scores of the queries against one tile of keys, and that tile's keys and values."""
    start = tl.multiple_of(start, COLUMNS)
    keys = load_tile(key, start, size, COLUMNS, KEY_HEADS, queries.shape[1], MASKED)
    values = load_tile(value, start, size, COLUMNS, KEY_HEADS, queries.shape[1], MASKED)
    scores = capped(tl.dot(queries, keys.T, input_precision="ieee"), cap)
    if MASKED:
        columns = start + tl.arange(0, COLUMNS)
        firsts = tl.load(seen_from + columns, columns < size, 0)
        ends = tl.load(seen_to + columns, columns < size, 0)
        seen = (firsts[None, :] <= rows[:, None]) & (rows[:, None] < ends[None, :])
        if horizons is not None:
            seen &= own_depths[:, None] < tl.load(horizons + columns, columns < size, 0)[None, :]
        scores = tl.where(seen, scores, float("-inf"))
    return scores, keys, values


@triton.jit
def softmax_step(
    scores: tl.tensor, values: tl.tensor, scale: float, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one tile of keys to an online softmax in base 2."""
    raised = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - raised[:, None])
    decay = tl.exp2(peak - raised)
    mass = mass * decay + tl.sum(weights, 1)
    return raised, mass, tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")


@triton.jit
def query_tile(
    visits: tl.tensor, count: int, size: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[int, tl.tensor]:
    """This program's first query, and its row of `visits`."""
    tile = tl.cdiv(count, ROWS) - 1 - tl.program_id(1)  # late tiles see the most keys, so they start first
    return tile * ROWS, visits + tile * (2 + tl.cdiv(size, COLUMNS))


@triton.jit(do_not_specialize=_SIZES)
def attention(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, log_sum_exp: tl.tensor, scale: float,
    cap: tl.constexpr, sinks: tl.tensor,
    visits: tl.tensor, seen_from: tl.tensor, seen_to: tl.tensor, depths: tl.tensor, horizons: tl.tensor,
    count: int, size: int, first: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0)
    key += head // (HEADS // KEY_HEADS) * SIZE
    value += head // (HEADS // KEY_HEADS) * SIZE
    start, visits = query_tile(visits, count, size, ROWS, COLUMNS)
    rows = start + tl.arange(0, ROWS)
    own_depths = rows if depths is None else tl.load(depths + rows, rows < count, 0)
    log_sum_exp += head * count + rows
    queries = load_tile(query + head * SIZE, start, count, ROWS, HEADS, SIZE, True)
    scale *= LOG2_E

    resumed = tl.where(first > 0, count, 0)
    total = load_tile(output + head * SIZE, start, resumed, ROWS, HEADS, SIZE, True).to(tl.float32)
    unseen = -1e30 if sinks is None else tl.load(sinks + head)  # finite, as a row may see nothing of a tile
    peak = tl.load(log_sum_exp, rows < resumed, unseen) * LOG2_E
    mass = tl.full((ROWS,), 1.0, tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(visits + 1) if masked else tl.load(visits) - first // COLUMNS):
            at = tl.load(visits + 2 + step) if masked else first + step * COLUMNS
            scores, _, values = _key_tile(
                queries, rows, key, value, seen_from, seen_to, own_depths, horizons, at, size, cap,
                KEY_HEADS, COLUMNS, masked,
            )  # fmt: skip
            peak, mass, total = softmax_step(scores, values, scale, peak, mass, total)
    store_tile(output + head * SIZE, total * (1 / mass)[:, None], start, count, HEADS)
    tl.store(log_sum_exp, (peak + tl.log2(mass)) / LOG2_E, rows < count)


@triton.jit(do_not_specialize=_SIZES)
def attention_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, upstream: tl.tensor, log_sum_exp: tl.tensor, deltas: tl.tensor,
    scale: float, cap: tl.constexpr, output: tl.tensor, d_query: tl.tensor,
    visits: tl.tensor, seen_from: tl.tensor, seen_to: tl.tensor, depths: tl.tensor, horizons: tl.tensor,
    count: int, size: int, first: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The queries' gradient. Also writes `deltas`, upstream . output, for `attention_keys`."""
    head = tl.program_id(0)
    key += head // (HEADS // KEY_HEADS) * SIZE
    value += head // (HEADS // KEY_HEADS) * SIZE
    start, visits = query_tile(visits, count, size, ROWS, COLUMNS)
    rows = start + tl.arange(0, ROWS)
    own_depths = rows if depths is None else tl.load(depths + rows, rows < count, 0)
    queries = load_tile(query + head * SIZE, start, count, ROWS, HEADS, SIZE, True)
    d_outputs = load_tile(upstream + head * SIZE, start, count, ROWS, HEADS, SIZE, True)
    outputs = load_tile(output + head * SIZE, start, count, ROWS, HEADS, SIZE, True)
    delta = tl.sum(outputs.to(tl.float32) * d_outputs.to(tl.float32), 1)
    tl.store(deltas + head * count + rows, delta, rows < count)
    normaliser = tl.load(log_sum_exp + head * count + rows, rows < count, 0.0) * LOG2_E

    total = tl.zeros((ROWS, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for step in range(tl.load(visits + 1) if masked else tl.load(visits) - first // COLUMNS):
            at = tl.load(visits + 2 + step) if masked else first + step * COLUMNS
            scores, keys, values = _key_tile(
                queries, rows, key, value, seen_from, seen_to, own_depths, horizons, at, size, cap,
                KEY_HEADS, COLUMNS, masked,
            )  # fmt: skip
            weights = tl.exp2(scores * (scale * LOG2_E) - normaliser[:, None])
            d_scores = weights * (tl.dot(d_outputs, values.T, input_precision="ieee") - delta[:, None])
            if cap is not None:
                d_scores *= cap_slope(scores, cap)
            total = tl.dot(d_scores.to(keys.dtype), keys, total, input_precision="ieee")
    from_trunk = load_tile(d_query + head * SIZE, start, tl.where(first > 0, count, 0), ROWS, HEADS, SIZE, True)
    store_tile(d_query + head * SIZE, total * scale + from_trunk.to(tl.float32), start, count, HEADS)


@triton.jit(do_not_specialize=_SIZES)
def attention_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, upstream: tl.tensor, log_sum_exp: tl.tensor, deltas: tl.tensor,
    scale: float, cap: tl.constexpr, d_key: tl.tensor, d_value: tl.tensor,
    seen_from: tl.tensor, seen_to: tl.tensor, depths: tl.tensor, horizons: tl.tensor,
    count: int, size: int, first: int,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One query head's share of the gradients of keys and values, stored from token `first` on.

    The queries that see a tile of keys are one run, up to the end of its largest subtree.
    """
    head = tl.program_id(0)
    query += head * SIZE
    upstream += head * SIZE
    log_sum_exp += head * count
    deltas += head * count
    start = first + tl.program_id(1) * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    keys = load_tile(key + head // (HEADS // KEY_HEADS) * SIZE, start, size, COLUMNS, KEY_HEADS, SIZE, True)
    values = load_tile(value + head // (HEADS // KEY_HEADS) * SIZE, start, size, COLUMNS, KEY_HEADS, SIZE, True)
    firsts = tl.load(seen_from + columns, columns < size, count)
    ends = tl.load(seen_to + columns, columns < size, 0)

    # Query begin + i sees a key when first_seen <= i < last_seen.
    begin = tl.min(firsts)
    first_seen, last_seen = (firsts - begin)[:, None], (ends - begin)[:, None]
    d_keys = tl.zeros((COLUMNS, SIZE), tl.float32)
    d_values = tl.zeros((COLUMNS, SIZE), tl.float32)
    for offset in range(0, tl.max(ends) - begin, ROWS):
        places = offset + tl.arange(0, ROWS)
        queries = load_tile(query, begin + offset, count, ROWS, HEADS, SIZE, True)
        d_outputs = load_tile(upstream, begin + offset, count, ROWS, HEADS, SIZE, True)
        normaliser = tl.load(log_sum_exp + begin + places, places < count - begin, 0.0) * LOG2_E
        delta = tl.load(deltas + begin + places, places < count - begin, 0.0)
        scores = capped(tl.dot(keys, queries.T, input_precision="ieee"), cap)
        weights = tl.exp2(scores * (scale * LOG2_E) - normaliser[None, :])
        weights = tl.where((first_seen <= places[None, :]) & (places[None, :] < last_seen), weights, 0.0)
        if depths is not None:
            own_depths = tl.load(depths + begin + places, places < count - begin, 0)
            weights = tl.where(
                own_depths[None, :] < tl.load(horizons + columns, columns < size, 0)[:, None], weights, 0.0
            )
        d_scores = weights * (tl.dot(values, d_outputs.T, input_precision="ieee") - delta[None, :])
        if cap is not None:
            d_scores *= cap_slope(scores, cap)
        d_values = tl.dot(weights.to(values.dtype), d_outputs, d_values, input_precision="ieee")
        d_keys = tl.dot(d_scores.to(keys.dtype), queries, d_keys, input_precision="ieee")
    store_tile(d_key + head * SIZE, d_keys * scale, start - first, size - first, HEADS)
    store_tile(d_value + head * SIZE, d_values, start - first, size - first, HEADS)
