"""How much the decoder takes on at once, on each kind of device."""

from collections import Counter
from typing import Any, NamedTuple

import torch

from pvminer_fast.inference.schedule import pages_for
from pvminer_fast.models.memory import USABLE_SHARE
from pvminer_fast.models.precision import free_memory
from pvminer_fast.models.shapes import ModelShape
from pvminer_kernels.sizes import PAGE


class Sizes(NamedTuple):
    rows: int  # under way at once
    tokens: int  # of a pass
    logit_rows: int  # whose logits are held at once
    in_flight: int  # passes that are launched before the host waits for the first
    fixed_cost: int  # of a pass, as so many tokens: it reads all the weights, however few it has

    def least_chance(self, rows: int) -> float:
        """A drafted token costs a token. If it is right, it saves that, its row's own work and a share of a pass."""
        return max(0.1, 1 / (1.5 + self.fixed_cost / max(1, rows)))


SIZES = {"cuda": Sizes(512, 4096, 1024, 2, 300), "cpu": Sizes(64, 1024, 128, 1, 32)}


def page_bytes(shape: ModelShape, width: int) -> int:
    """Of the keys and values in one layer."""
    return 2 * PAGE * shape.kv_width * width


def pages_that_fit(model: Any, pages: int, sizes: Sizes) -> int:
    """So many and a whole context more, or as many as each device has room for beside a pass's work."""
    shape, width = ModelShape.from_config(model.config.to_dict()), model.dtype.itemsize
    work = width * (sizes.tokens * 8 * (shape.mlp + shape.hidden) + 2 * sizes.logit_rows * shape.vocabulary)
    layers: Counter[torch.device] = Counter(next(layer.parameters()).device for layer in model.get_decoder().layers)
    page = page_bytes(shape, width)
    room = min((USABLE_SHARE * free_memory(device) - work) / (count * page) for device, count in layers.items())
    return 1 + max(0, min(pages + pages_for(model.config.max_position_embeddings) + 1, int(room)))
