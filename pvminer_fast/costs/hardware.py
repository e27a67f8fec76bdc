"""GPUs and interconnects, from their makers' data sheets."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pvminer_fast.errors import UserError

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    device: str  # part of the name that CUDA reports
    memory_gib: float  # what CUDA can allocate, a little under the nominal size
    tflops: float  # dense bf16
    bandwidth_gbs: float  # of its own memory
    link_gbs: float  # to the other GPUs of its node, in one direction
    per_node: int


GPUS = {
    "a10-24gb": Gpu("A10", 22.0, 125, 600, 32, 4),
    "a100-40gb": Gpu("A100-SXM4-40GB", 39.4, 312, 1555, 300, 8),
    "a100-80gb": Gpu("A100-SXM4-80GB", 79.2, 312, 2039, 300, 8),
    "b200-180gb": Gpu("B200", 178.3, 2250, 7700, 900, 8),
    "h100-80gb": Gpu("H100 80GB", 79.2, 989, 3350, 450, 8),
    "h200-141gb": Gpu("H200", 139.8, 989, 4800, 450, 8),
    "l4-24gb": Gpu("L4", 22.0, 121, 300, 32, 4),
    "l40s-48gb": Gpu("L40S", 44.4, 362, 864, 32, 4),
    "rtx4090-24gb": Gpu("RTX 4090", 23.5, 165, 1008, 32, 4),
}
GPU_ALIASES = {name.partition("-")[0]: name for name in GPUS}  # of two sizes, the larger
OTHER_GPU = GPUS["l40s-48gb"]  # what training takes an unknown GPU for: one without fast links

# GB/s out of one node, in one direction, over all its adapters.
INTERCONNECTS = {
    "infiniband-8x400": 400.0,
    "infiniband-400": 50.0,
    "infiniband-200": 25.0,
    "ethernet-100": 12.5,
    "ethernet-25": 3.125,
}
# Assumed, not measured: the share of a link's rate that a large collective gets, and a ring's delay at each rank.
LINK_EFFICIENCY, HOP_SECONDS = 0.7, 5e-6


def known_gpu(device: str) -> Gpu | None:
    """By whole words, as a GH200 is no H200. Nor is an H200 NVL, which has a data sheet of its own."""
    return next((gpu for gpu in GPUS.values() if re.search(rf"\b{gpu.device}\b(?! NVL| PCIe)", device)), None)


def look_up[Entry](table: Mapping[str, Entry], name: str, option: str) -> Entry:
    if name.lower() not in table:
        nearest = difflib.get_close_matches(name.lower(), table, n=1)
        hint = f"Did you mean `{nearest[0]}`? " if nearest else ""
        raise UserError(f"{option}: unknown name `{name}`. {hint}The names are {', '.join(table)}.")
    return table[name.lower()]


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    gpus: int
    per_node: int
    interconnect_gbs: float

    @classmethod
    def named(cls, gpu: str, gpus: int = 1, per_node: int | None = None, interconnect: str = "infiniband-400") -> Self:
        """`interconnect` is a name, or a node's GB/s."""
        kind = look_up(GPUS, GPU_ALIASES.get(gpu.lower(), gpu), "--gpu")
        rate = float(interconnect) if re.fullmatch(r"\d+(\.\d+)?", interconnect) else 0
        cluster = cls(
            kind, gpus, per_node or kind.per_node, rate or look_up(INTERCONNECTS, interconnect, "--interconnect")
        )
        if gpus % cluster.nodes:
            raise UserError(f"--gpus {gpus} cannot be spread evenly over {cluster.nodes} nodes. Set --gpus-per-node.")
        return cluster

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.per_node)

    def ring_rate(self, ranks: int) -> float:
        """Bytes a second that each of so many neighbouring ranks receives in a ring, which its slowest link sets."""
        slowest = self.gpu.link_gbs if ranks <= self.per_node else min(self.gpu.link_gbs, self.interconnect_gbs)
        return slowest * 1e9 * LINK_EFFICIENCY
