"""Tile sizes. They are fixed, because autotuning would cost more than a short job takes."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def arguments(self) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return {"ROWS": self.rows, "COLUMNS": self.columns, **options}


# In attention, rows are queries and columns are keys.
HOPPER = {
    "head": Tiles(128, 128, 4, 3),
    "attention": Tiles(64, 64, 4, 3),
    "attention_queries": Tiles(64, 64, 4, 2),
    "attention_keys": Tiles(32, 128, 8, 3),  # (32, 64, 4, 3) is faster, but spills under Triton 3.8
    "paged_attention": Tiles(64, 64, 4, 3),
    "swiglu": Tiles(64, 64, 4, 1),
    "swiglu_backward": Tiles(32, 64, 4, 2),
}
# These fit the 99 KiB of shared memory of an L40S or a desktop card.
PORTABLE = {
    "head": Tiles(128, 128, 8, 3),
    "attention": Tiles(128, 32, 8, 3),
    "attention_queries": Tiles(64, 32, 4, 2),
    "attention_keys": Tiles(16, 64, 4, 3),
    "paged_attention": Tiles(128, 32, 8, 3),
    "swiglu": Tiles(64, 64, 4, 1),
    "swiglu_backward": Tiles(32, 64, 4, 2),
}
# For heads wider than 128, at which the tiles above spill. Chosen by compiling, not by timing.
WIDE_HEADS = {
    "attention": Tiles(64, 32, 8, 2),
    "attention_queries": Tiles(32, 32, 8, 2),
    "attention_keys": Tiles(16, 32, 8, 2),
    "paged_attention": Tiles(64, 32, 8, 2),
}
WIDEST_HEADS = {  # likewise, over 256
    "attention": Tiles(32, 32, 8, 1),
    "attention_queries": Tiles(16, 32, 8, 1),
    "attention_keys": Tiles(16, 16, 8, 1),
    "paged_attention": Tiles(32, 32, 8, 1),
}
# Exact fp32 products cannot use tensor cores, so their operands sit in registers.
EXACT = {
    "head": Tiles(32, 64, 8, 2),
    "attention": Tiles(16, 16, 8, 1),
    "attention_queries": Tiles(16, 16, 8, 1),
    "attention_keys": Tiles(16, 16, 8, 1),
    "paged_attention": Tiles(16, 16, 8, 1),
    "swiglu": Tiles(32, 32, 4, 1),
    "swiglu_backward": Tiles(16, 32, 4, 1),
}


@cache
def generation(device: torch.device) -> int:
    """The major compute capability, or 0 in the interpreter."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def tiles_for(kernel: str, like: Tensor) -> Tiles:
    """For attention, `like` is the queries."""
    major = generation(like.device)
    if major and like.dtype == torch.float32:
        return EXACT[kernel]
    if kernel in WIDE_HEADS and like.shape[-1] > 128:
        return (WIDEST_HEADS if like.shape[-1] > 256 else WIDE_HEADS)[kernel]
    return (HOPPER if major in (0, 9) else PORTABLE)[kernel]
