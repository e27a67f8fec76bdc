"""How much the decoder takes on at once, on each kind of device."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from pvminer_fast.inference.schedule import pages_for
from pvminer_fast.models.memory import USABLE_SHARE, recurrence_bytes
from pvminer_fast.models.precision import free_memory
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.sizes import PAGE


class Sizes(NamedTuple):
    rows: int  # under way at once
    tokens: int  # of a pass
    logit_rows: int  # whose logits are held at once
    in_flight: int  # passes that are launched before the host waits for the first
    fixed_cost: int  # of a pass, as so many tokens: it reads all the weights, however few it has

    def least_chance(self, rows: int, fed_twice: bool = False) -> float:
        """A drafted token costs a token. If it is right, it saves that, its row's own work and a share of a pass."""
        return max(0.1, 1 / (1.5 - fed_twice + self.fixed_cost / max(1, rows)))


class Capacity(NamedTuple):
    pages: int
    states: int = 0  # of recurrent layers


SIZES = {"cuda": Sizes(512, 4096, 1024, 2, 300), "cpu": Sizes(64, 1024, 128, 1, 32)}


def storage_bytes(shape: ModelShape, width: int, capacity: Capacity) -> int:
    """Over all layers. A state is kept in fp32."""
    stored = [layer.recurrence.stored for layer in shape.stack if layer.recurrence]
    state = sum(width * math.prod(tail) + 4 * math.prod(own) for tail, own in stored)
    return round(capacity.pages * PAGE * 2 * shape.kv_width * shape.layers * width) + capacity.states * state


def states_for(shape: ModelShape, rows: int) -> int:
    """For the rows, the messages that two or more of them share, an instruction and the empty one."""
    return rows + rows // 2 + 2 if any(layer.recurrence for layer in shape.stack) else 0


def capacity_that_fits(model: Any, shape: ModelShape, rows: int, tokens: int, sizes: Sizes) -> Capacity:
    """For so many rows and a whole context more, or as much as each device has room for beside a pass's work."""
    width, states = model.dtype.itemsize, states_for(shape, rows)
    work = width * (sizes.tokens * 8 * (shape.mlp + shape.hidden) + 2 * sizes.logit_rows * shape.vocabulary)
    work += sizes.tokens * recurrence_bytes(shape) / 2  # without its backward
    work += 4 * storage_bytes(shape, width, Capacity(0, states)) / shape.layers
    layers: Counter[torch.device] = Counter(next(layer.parameters()).device for layer in model.get_decoder().layers)
    room = min((USABLE_SHARE * free_memory(device) - work) * shape.layers / count for device, count in layers.items())
    wanted = Capacity(rows * (pages_for(tokens) + 1), states)
    states = states and max(1, int(states * min(1, room / storage_bytes(shape, width, wanted))))
    pages = (room - storage_bytes(shape, width, Capacity(0, states))) / max(1, storage_bytes(shape, width, Capacity(1)))
    return Capacity(
        1 + max(0, min(wanted.pages + pages_for(model.config.max_position_embeddings) + 1, int(pages))), states
    )
