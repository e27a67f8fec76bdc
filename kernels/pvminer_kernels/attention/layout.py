"""Which token sees which, in the forms that the kernels read. Each is built once and serves every layer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pvminer_kernels.backend import send
from pvminer_kernels.sizes import query_runs, unmasked_keys
from pvminer_kernels.tiles import Tiles


class Block(NamedTuple):
    """What a run of queries sees: the first `unmasked` keys, and those of `keys` that the additive mask allows."""

    unmasked: int
    keys: Tensor
    mask: Tensor


class TreeLayout:
    """A forest laid out depth first: token i attends to j exactly when `j <= i < subtree_end[j]`.

    Every token has a key. `queries` lists those that have a query too, in rising order; by default all do. Both
    tensors are given on the CPU, so that nothing here waits for `device`.

    The queries that see a key are always one run: query q sees key j when `seen_from[j] <= q < seen_to[j]`. With a
    `window`, a query sees only so many of its ancestors, itself included. It then also needs `depths[q] < horizons[j]`.
    """

    def __init__(
        self,
        subtree_end: Tensor,
        device: torch.device | str = "cpu",
        queries: Tensor | None = None,
        window: int | None = None,
    ) -> None:
        self.size, self.device, self.window = len(subtree_end), torch.device(device), window
        self.count = self.size if queries is None else len(queries)
        self._read(subtree_end, queries)
        self.seen_from, self.seen_to = (send(each, self.device).clone() for each in (self._from, self._to))
        self.depths, self.horizons = (send(each, self.device).clone() if window else None for each in self._reach)
        self._visits: dict[tuple[int, int, int], Tensor] = {}

    def _read(self, subtree_end: Tensor, queries: Tensor | None) -> None:
        ends, tokens = subtree_end.cpu().numpy(), np.arange(self.size)
        self._ends = ends
        self.queries = tokens if queries is None else queries.cpu().numpy()
        if not ((ends > tokens) & (ends <= self.size)).all():
            raise ValueError("subtree_end[j] must lie after j, and at most at the number of tokens")
        if not (np.diff(self.queries, prepend=-1, append=self.size) > 0).all():
            raise ValueError("queries must be distinct tokens of the tree, in rising order")
        before = np.bincount(self.queries + 1, minlength=self.size + 1).cumsum(dtype=np.int32)
        depths = (tokens - np.bincount(ends, minlength=self.size + 1)[:-1].cumsum()).astype(np.int32)
        self.depth, self._reach = int(depths.max()) + 1, (depths[self.queries], depths + (self.window or self.size))
        first, stop = before[:-1], self._within_window(before[ends]) if self.window else before[ends]
        self._from, self._to = np.where(first < stop, first, self.count), np.where(first < stop, stop, 0)
        # The trunk is the first keys, which all later queries see. The lead is the first queries, which see all before.
        self.trunk = 0 if self.window else int((self._to == self.count).cumprod().sum())
        chain = min(self.count, self.window or self.size)
        self.lead = int(((self.queries[:chain] == tokens[:chain]) & (depths[:chain] == tokens[:chain])).sum())
        self._blocks: dict[tuple[int, int, torch.dtype, bool], list[Block]] = {}

    def _within_window(self, stops: np.ndarray) -> np.ndarray:
        """Each key's run of queries, without those at its end that are too deep."""
        (depths, horizons), cut = self._reach, np.empty_like(stops)
        for stop in np.unique(stops):
            least_from_here = np.minimum.accumulate(depths[:stop][::-1])[::-1]
            cut[stops == stop] = least_from_here.searchsorted(horizons[stops == stop])
        return cut

    def overwrite(self, subtree_end: Tensor, queries: Tensor | None = None) -> None:
        """Become another tree of this size, in the device memory that a CUDA graph has recorded."""
        self._read(subtree_end, queries)
        tables = self.seen_from, self.seen_to, self.depths, self.horizons
        for table, values in zip(tables, (self._from, self._to, *self._reach), strict=True):
            if table is not None:
                table.copy_(send(values, self.device))
        for sizes, table in self._visits.items():
            table.copy_(self._list_visits(*sizes))

    def queries_before(self, token: int) -> int:
        return int(self.queries.searchsorted(token))

    def visits(self, tiles: Tiles, first: int = 0) -> Tensor:
        """int32 [query tiles, 2 + key tiles]: how many leading key tiles every query sees whole, how many more from
        key `first` on are seen in part or later on, and the first key of each of those."""
        sizes = tiles.rows, tiles.columns, first
        if sizes not in self._visits:
            self._visits[sizes] = self._list_visits(*sizes)
        return self._visits[sizes]

    def _list_visits(self, rows: int, columns: int, first: int) -> Tensor:
        keys, queries = np.arange(0, self.size, columns), np.arange(0, self.count, rows)[:, None]
        least, most = np.minimum, np.maximum
        whole = (most.accumulate(most.reduceat(self._from, keys)) <= queries) & (keys + columns <= self.size)
        whole &= least.accumulate(least.reduceat(self._to, keys)) >= least(queries + rows, self.count)
        masked = (most.reduceat(self._to, keys) > queries) & (least.reduceat(self._from, keys) < queries + rows)
        if self.window:
            depths, horizons = self._reach
            whole[:] = False
            masked &= least.reduceat(depths, queries[:, 0])[:, None] < most.reduceat(horizons, keys)
        masked &= ~whole & (keys >= first)
        firsts = np.argsort(~masked, axis=1, kind="stable") * columns
        return send(np.column_stack([whole.sum(1), masked.sum(1), firsts]).astype(np.int32), self.device)

    def blocks(self, length: int, group: int, dtype: torch.dtype, all_masked: bool = False) -> list[Block]:
        """The queries after the lead, `length` at a time. A mask has a row for each of a query's `group` heads.

        With `all_masked`, the lead has blocks too, and no key is left out of a mask.
        """
        if (kind := (length, group, dtype, all_masked)) not in self._blocks:
            # Only a CPU's kernel gives the log-sum-exp that joins masked keys to the others.
            apart = self.device.type == "cpu" and not (self.window or all_masked)
            runs = query_runs(self.queries, 0 if all_masked else self.lead, length)
            self._blocks[kind] = [self._block(start, stop, group, dtype, apart) for start, stop in runs]
        return self._blocks[kind]

    def _block(self, start: int, stop: int, group: int, dtype: torch.dtype, apart: bool) -> Block:
        seen_from, seen_to, depths, horizons = map(torch.from_numpy, (self._from, self._to, *self._reach))
        queries, depths = torch.arange(start, stop)[:, None], depths[start:stop, None]
        unmasked = unmasked_keys(self._ends, *self.queries[[start, stop - 1]]) if apart else 0
        keys = ((seen_from < stop) & (seen_to > start) & (horizons > depths.min())).nonzero().squeeze(1)[unmasked:]
        seen = (seen_from[keys] <= queries) & (queries < seen_to[keys])
        mask = torch.where(seen & (depths < horizons[keys]) if self.window else seen, 0.0, -torch.inf).to(dtype)
        # CUDA's kernel wants rows a multiple of 8 apart. Otherwise every layer makes and keeps a padded copy.
        padded = send(torch.nn.functional.pad(mask, (0, -len(keys) % 8)), self.device)
        return Block(unmasked, send(keys, self.device), padded.repeat_interleave(group, 0)[:, : len(keys)])
