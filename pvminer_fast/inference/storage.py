"""What the decoder stores of the sequences under way: keys and values in pages, and recurrent layers' states."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.inference.schedule import Pass
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.backend import send
from pvminer_kernels.sizes import PAGE


class Storage:
    """`layers` has each one's keys and values as [key heads, slots, size], or its tails and states by their number."""

    def __init__(self, decoder: Any, shape: ModelShape, pages: int, states: int) -> None:
        alike = defaultdict(list)  # such layers share a block, so that a copy takes few calls
        for index, (layer, module) in enumerate(zip(shape.stack, decoder.layers, strict=True)):
            alike[next(module.parameters()).device, layer.recurrence, layer.attention and layer.attention[1:3]].append(
                index
            )
        self.layers: dict[int, Sequence[Tensor]] = {}
        self._paged: list[Tensor] = []
        self._states: list[Tensor] = []
        like = decoder.norm.weight
        for (device, recurrence, heads), indices in alike.items():
            if heads:
                block = like.new_empty(len(indices), 2, heads[0], pages, PAGE, heads[1], device=device)
                self._paged.append(block)
                self.layers |= dict(zip(indices, map(tuple, block.flatten(3, 4)), strict=True))
            elif recurrence:
                kinds = zip(
                    recurrence.stored, (like.dtype, torch.promote_types(like.dtype, torch.float32)), strict=True
                )
                blocks = [torch.zeros(len(indices), states, *size, dtype=dtype, device=device) for size, dtype in kinds]
                self._states += blocks
                self.layers |= dict(zip(indices, zip(*blocks, strict=True), strict=True))

    def copy(self, built: Pass) -> None:
        for blocks, axis, copies in ((self._paged, 3, built.copies), (self._states, 1, built.state_copies)):
            for block in blocks if copies else ():
                sources, targets = send(np.array(copies).T.copy(), block.device)
                block.index_copy_(axis, targets, block.index_select(axis, sources))
