"""Which token sees which, in the forms that the kernels read. Each is built once and serves every layer."""

from typing import NamedTuple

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
        self._ends = subtree_end.to("cpu", torch.int32)
        self.size = len(subtree_end)
        if not ((self._ends > torch.arange(self.size)) & (self._ends <= self.size)).all():
            raise ValueError("subtree_end[j] must lie after j, and at most at the number of tokens")
        self.device = torch.device(device)
        self.subtree_end = send(self._ends, self.device)
        self.trunk = int((self._ends == self.size).cumprod(0).sum())  # the first tokens, which all later ones see
        self._visits: dict[tuple[int, int], Tensor] = {}
        self._blocks: dict[tuple[int, torch.dtype], list[Block]] = {}

    def visits(self, tiles: Tiles) -> Tensor:
        """int32 [query tiles, 1 + most visits]: how many key tiles need a mask, then the first key of each.

        Key tiles that lie in the trunk and before the queries need no mask and are not listed.
        """
        if tiles[:2] not in self._visits:
            padded = torch.nn.functional.pad(self._ends, (0, -self.size % tiles.columns))
            reach = padded.view(-1, tiles.columns).amax(1)
            keys = torch.arange(0, self.size, tiles.columns)
            queries = torch.arange(0, self.size, tiles.rows)[:, None]
            unmasked = keys + tiles.columns <= queries.clamp(max=self.trunk)
            visited = (reach > queries) & (keys < queries + tiles.rows) & ~unmasked
            counts = visited.sum(1, keepdim=True)
            firsts = (~visited).argsort(dim=1, stable=True)[:, : int(counts.max())] * tiles.columns
            self._visits[tiles[:2]] = send(torch.cat([counts, firsts], 1).int(), self.device)
        return self._visits[tiles[:2]]

    def blocks(self, length: int, dtype: torch.dtype) -> list[Block]:
        """The queries after the trunk, `length` at a time."""
        if (length, dtype) not in self._blocks:
            blocks = []
            for start in range(self.trunk, self.size, length):
                queries = torch.arange(start, min(start + length, self.size))[:, None]
                keys = (self._ends[: start + length] > start).nonzero().squeeze(1)
                mask = torch.where((keys <= queries) & (queries < self._ends[keys]), 0.0, -torch.inf).to(dtype)
                blocks.append(Block(send(keys, self.device), send(mask, self.device)))
            self._blocks[length, dtype] = blocks
        return self._blocks[length, dtype]
