"""Which token sees which, in the forms that the kernels read. Each is built once and serves every layer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvminer_kernels.backend import send
from pvminer_kernels.tiles import Tiles


class Block(NamedTuple):
    """Every key that a run of queries sees, and the additive mask between the two."""

    keys: Tensor
    mask: Tensor


class TreeLayout:
    """A forest laid out depth first: token i attends to j exactly when `j <= i < subtree_end[j]`.

    `subtree_end` is given on the CPU, so that nothing here waits for `device`.
    """

    def __init__(self, subtree_end: Tensor, device: torch.device | str = "cpu") -> None:
        self.size, self.device = len(subtree_end), torch.device(device)
        self._read(subtree_end)
        self.subtree_end = send(self._ends, self.device).clone()
        self._visits: dict[tuple[int, int], Tensor] = {}

    def _read(self, subtree_end: Tensor) -> None:
        self._ends = subtree_end.to("cpu", torch.int32)
        if not ((self._ends > torch.arange(self.size)) & (self._ends <= self.size)).all():
            raise ValueError("subtree_end[j] must lie after j, and at most at the number of tokens")
        self.trunk = int((self._ends == self.size).cumprod(0).sum())  # the first tokens, which all later ones see
        self._blocks: dict[tuple[int, int, torch.dtype], list[Block]] = {}

    def overwrite(self, subtree_end: Tensor) -> None:
        """Become another tree of this size, in the device memory that a CUDA graph has recorded."""
        self._read(subtree_end)
        self.subtree_end.copy_(send(self._ends, self.device))
        for sizes, table in self._visits.items():
            table.copy_(self._list_visits(*sizes))

    def visits(self, tiles: Tiles) -> Tensor:
        """int32 [query tiles, 2 + key tiles]: how many leading key tiles every query sees whole, how many more are
        seen in part or later on, and the first key of each of those."""
        if tiles[:2] not in self._visits:
            self._visits[tiles[:2]] = self._list_visits(*tiles[:2])
        return self._visits[tiles[:2]]

    def _list_visits(self, rows: int, columns: int) -> Tensor:
        ends = np.pad(self._ends.numpy(), (0, -self.size % columns)).reshape(-1, columns)
        keys, queries = np.arange(0, self.size, columns), np.arange(0, self.size, rows)[:, None]
        inside_all = np.minimum.accumulate(ends.min(1)) >= np.minimum(queries + rows, self.size)
        whole = inside_all & (keys + columns <= queries)
        masked = (ends.max(1) > queries) & (keys < queries + rows) & ~whole
        firsts = np.argsort(~masked, axis=1, kind="stable") * columns
        return send(np.column_stack([whole.sum(1), masked.sum(1), firsts]).astype(np.int32), self.device)

    def blocks(self, length: int, group: int, dtype: torch.dtype) -> list[Block]:
        """The queries after the trunk, `length` at a time. A mask has a row for each of a query's `group` heads."""
        if (length, group, dtype) not in self._blocks:
            blocks = []
            for start in range(self.trunk, self.size, length):
                queries = torch.arange(start, min(start + length, self.size))[:, None]
                keys = (self._ends[: start + length] > start).nonzero().squeeze(1)
                mask = torch.where((keys <= queries) & (queries < self._ends[keys]), 0.0, -torch.inf).to(dtype)
                # CUDA's kernel wants rows a multiple of 8 apart. Otherwise every layer makes and keeps a padded copy.
                padded = send(torch.nn.functional.pad(mask, (0, -len(keys) % 8)), self.device)
                blocks.append(Block(send(keys, self.device), padded.repeat_interleave(group, 0)[:, : len(keys)]))
            self._blocks[length, group, dtype] = blocks
        return self._blocks[length, group, dtype]
