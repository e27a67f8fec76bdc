"""The head's sweep on Triton kernels: the vocabulary in chunks whose scratch memory has a fixed bound."""

import math

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pvminer_kernels.head import kernels
from pvminer_kernels.head.chunked import add_product
from pvminer_kernels.sizes import HEAD_SCRATCH
from pvminer_kernels.tiles import generation, tiles_for

MAX_ROWS = 8192
DEPTH_BYTES = 128  # of one row in one step of the product
LINE = 1024  # elements in one step of a loop along a row

# (quantum, lowest, headroom) of a tile's shift; see `kernels.exponentials`.
_WIDE_RANGE = (64.0, 0.0, 0.0)
_FP16_RANGE = (8.0, -120.0, 7.0)


def _slices(size: int, limit: int, multiple: int = 1) -> list[slice]:
    """The fewest near-equal pieces of at most `limit`, each starting at a multiple."""
    pieces = max(1, triton.cdiv(size, max(1, limit // multiple) * multiple))
    step = max(1, triton.cdiv(size, pieces * multiple)) * multiple
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


class _Chunks:
    """How rows x vocabulary is cut, and the arguments that both product kernels take for each piece."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.hidden, self.weight = hidden, weight
        self.tiles = tiles_for("head", hidden)
        self.rows = _slices(len(hidden), MAX_ROWS, self.tiles.rows)
        self.height = self.rows[0].stop if self.rows else 1
        limit = HEAD_SCRATCH // (self.height * hidden.element_size())
        self.columns = _slices(len(weight), limit, self.tiles.columns)
        self.tile_count = triton.cdiv(self.columns[0].stop, self.tiles.columns)

    def scratch(self) -> Tensor:
        return self.hidden.new_empty(self.height, self.tile_count * self.tiles.columns)

    def launch(self, kernel: triton.JITFunction, rows: slice, columns: slice, *arguments: object) -> None:
        hidden, weight, tiles = self.hidden[rows], self.weight[columns], self.tiles
        depth = DEPTH_BYTES // hidden.element_size() ** 2 * 2
        # Hopper's copy engine needs aligned rows. Before Hopper, Triton would imitate it without pipelining.
        aligned = not (hidden.shape[1] % 8 or hidden.data_ptr() % 16 or weight.data_ptr() % 16)
        tma = aligned and generation(hidden.device) not in (7, 8)
        sizes = len(hidden), len(weight), columns.start, self.tile_count
        grid = (triton.cdiv(len(hidden), tiles.rows) * triton.cdiv(len(weight), tiles.columns),)
        width = hidden.shape[1]
        if tma:
            hidden = TensorDescriptor.from_tensor(hidden, [tiles.rows, depth])
            weight = TensorDescriptor.from_tensor(weight, [tiles.columns, depth])
        kernel[grid](hidden, weight, *sizes, *arguments, WIDTH=width, DEPTH=depth, TMA=tma, **tiles.arguments)


def forward(
    hidden: Tensor, weight: Tensor, targets: Tensor, others: Tensor | None, cap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' logits, the log odds against them, and the `rest` that scales `others`."""
    count, width = hidden.shape
    chunks = _Chunks(hidden, weight)
    shifting = _FP16_RANGE if hidden.dtype == torch.float16 else _WIDE_RANGE
    target_logits, rest = (hidden.new_zeros(count, dtype=torch.float32) for _ in range(2))
    shift = torch.full_like(rest, shifting[1] - shifting[2])
    tile_shifts, tile_sums = (rest.new_empty(chunks.height, chunks.tile_count) for _ in range(2))
    scratch = None if others is None else chunks.scratch()

    kernels.target_logits[(count,)](hidden, weight, targets, target_logits, cap, width, LINE)
    for rows in chunks.rows:
        row_others = None if others is None else others[rows]
        for columns in chunks.columns:
            height, length = rows.stop - rows.start, columns.stop - columns.start
            per_tile = scratch, tile_shifts, tile_sums
            per_row = targets[rows], target_logits[rows]
            chunks.launch(kernels.exponentials, rows, columns, cap, *per_row, *per_tile, *shifting)
            kernels.merge_tiles[(height,)](
                *per_tile, shift[rows], rest[rows], row_others, length, chunks.tile_count,
                width, chunks.tiles.columns, LINE,
            )  # fmt: skip
            if scratch is not None and row_others is not None:
                add_product(row_others, scratch[:height, :length], weight[columns])
    return target_logits, rest.log().add_(shift, alpha=math.log(2)), rest


def hidden_gradient(
    weight: Tensor, targets: Tensor, others: Tensor, rest: Tensor, at_target: Tensor, slopes: Tensor | None
) -> Tensor:
    result = torch.empty_like(others, dtype=weight.dtype)
    kernels.hidden_gradient[(len(others),)](
        weight, targets, others, rest, at_target, slopes, result, weight.shape[1], LINE
    )
    return result


def weight_gradient(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    log_sum_exp: Tensor,
    upstream: Tensor,
    at_target: Tensor,
    cap: float | None,
) -> Tensor:
    chunks = _Chunks(hidden, weight)
    scratch, result = chunks.scratch(), torch.empty_like(weight)

    def d_logits(rows: slice, columns: slice) -> Tensor:
        per_row = targets[rows], log_sum_exp[rows], upstream[rows], at_target[rows]
        chunks.launch(kernels.logit_gradients, rows, columns, cap, *per_row, scratch)
        return scratch[: rows.stop - rows.start, : columns.stop - columns.start]

    for columns in chunks.columns:
        if len(chunks.rows) == 1:
            torch.mm(d_logits(chunks.rows[0], columns).T, hidden, out=result[columns])
        else:
            total = torch.zeros_like(weight[columns], dtype=torch.float32)
            for rows in chunks.rows:
                add_product(total, d_logits(rows, columns).T, hidden[rows])
            result[columns] = total
            del total
    return result
