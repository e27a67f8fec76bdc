"""Which stored keys each token of a decoding pass sees, in the forms that the two back ends read."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvminer_kernels.backend import send
from pvminer_kernels.sizes import PAGE
from pvminer_kernels.tiles import Tiles

TOKEN_MULTIPLE = 8  # of the tokens that attend to a long sequence, so that its products come in few shapes


def is_long(segments: int, keys: int) -> bool:
    return segments == 1 and keys > 768


class Segment(NamedTuple):
    """The pass's tokens `first` to `stop` attend to one stored sequence, each up to its own position."""

    first: int
    stop: int
    start: int  # the position of the sequence's first key
    length: int
    pages: Sequence[int]


class Room(NamedTuple):
    """The most that a level's segments, and all levels' pages, can come to."""

    segments: int
    pages: int


class Tables(NamedTuple):
    positions: Tensor
    # [levels, tiles, 6]: a tile's first row and its stop, where its pages are listed, its first key's position, and
    # the keys that all and that any of its rows see. A row is a token with one of the heads that share a key head.
    tiles: Tensor
    pages: Tensor


class Block(NamedTuple):
    """Segments of about one size, padded to a grid."""

    tokens: Tensor  # [segments, tokens]; a short segment repeats its last
    slots: Tensor  # [segments, keys + 1]
    mask: Tensor  # additive, for the last keys: [segments, tokens, 1, those keys]


class PagedLayout:
    """`levels` go from the most shared sequence to the least, and the first has every token that is no padding.

    With `room`, the tables have a fixed size, so that a CUDA graph can be replayed after `overwrite`.
    """

    def __init__(self, levels: Sequence[Sequence[Segment]], positions: np.ndarray, room: Room | None = None) -> None:
        self.levels, self.positions, self._room = levels, positions, room
        self._tables: dict[tuple[torch.device, int, Tiles], Tables] = {}
        self._blocks: dict[tuple[torch.device, int | None], list[list[Block]]] = {}

    def overwrite(self, levels: Sequence[Sequence[Segment]], positions: np.ndarray) -> None:
        self.levels, self.positions, self._blocks = levels, positions, {}
        for (device, group, tiles), tables in self._tables.items():
            for table, values in zip(tables, self._list(group, tiles), strict=True):
                table[: len(values)].copy_(send(values, device))

    def tables(self, device: torch.device, group: int, tiles: Tiles) -> Tables:
        if (device, group, tiles) not in self._tables:
            positions, rows, pages = self._list(group, tiles)
            pages = np.pad(pages, (0, self._room.pages - len(pages) if self._room else 0))
            self._tables[device, group, tiles] = Tables(*(send(one, device) for one in (positions, rows, pages)))
        return self._tables[device, group, tiles]

    def _list(self, group: int, tiles: Tiles) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        segments = [(depth, *one[:4], len(one.pages)) for depth, level in enumerate(self.levels) for one in level]
        depth, first, stop, start, length, pages = np.array(segments).T
        counts = -((first - stop) * group // tiles.rows)
        owner = np.repeat(np.arange(len(segments)), counts)
        rows = first[owner] * group + (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * tiles.rows
        stops = np.minimum(rows + tiles.rows, stop[owner] * group)
        # Within a segment, tokens either rise in position or all see the whole sequence.
        whole, seen = (
            np.minimum(self.positions[at // group] + 1 - start[owner], length[owner]) for at in (rows, stops - 1)
        )
        columns = [rows, stops, (pages.cumsum() - pages)[owner], start[owner], whole - whole % tiles.columns, seen]
        per_level = np.bincount(depth[owner], minlength=len(self.levels))
        size = len(self.positions)
        most = size * group // tiles.rows + min(size, self._room.segments) if self._room else per_level.max()
        table = np.zeros((len(self.levels), most, len(columns)), np.int32)
        table[np.arange(most) < per_level[:, None]] = np.stack(columns, 1)
        listed = np.fromiter(chain.from_iterable(one.pages for level in self.levels for one in level), np.int32)
        return self.positions.astype(np.int32), table, listed

    def blocks(self, device: torch.device, window: int | None = None) -> list[list[Block]]:
        """For each level."""
        if (device, window) not in self._blocks:
            levels = self._blocks[device, window] = []
            for level in self.levels:
                alike = defaultdict(list)
                for one in level:
                    alike[(one.stop - one.first).bit_length() // 2, (one.length // 256).bit_length()].append(one)
                levels.append([self._block(segments, device, window) for segments in alike.values()])
        return self._blocks[device, window]

    def _block(self, segments: list[Segment], device: torch.device, window: int | None) -> Block:
        first, stop, start, length = np.array([one[:4] for one in segments]).T[..., None]
        most = (stop - first).max()
        most += -most % TOKEN_MULTIPLE if is_long(len(segments), length.max() + 1) else 0
        tokens = np.minimum(first + np.arange(most), stop - 1)
        reach = self.positions[tokens] + 1 - start
        skipped = np.clip(reach.min(1, keepdims=True) - window, 0, length) if window else np.zeros_like(length)
        keys, counts = skipped + np.arange((length - skipped).max() + 1), np.array([len(one.pages) for one in segments])
        places = np.where(keys < length, keys, 0)  # storage that was never written may hold anything
        pages = np.fromiter(chain.from_iterable(one.pages for one in segments), np.int64)
        slots = pages[(counts.cumsum() - counts)[:, None] + places // PAGE] * PAGE + places % PAGE
        seen = np.minimum(reach, length)[..., None, None]
        last = keys[:, None, None, 0 if window else seen.min() :]
        visible = (last < seen) & (last >= reach[..., None, None] - window) if window else last < seen
        mask = np.where(visible, np.float32(0), np.float32(-np.inf))
        return Block(*(send(one, device) for one in (tokens, slots, mask)))
