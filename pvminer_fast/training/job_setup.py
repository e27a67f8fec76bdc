"""The `auto` settings, resolved for this hardware before any weights load."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from pvminer_fast.config import Config
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.costs.hardware import OTHER_GPU, Gpu, known_gpu
from pvminer_fast.models.adapter import AdapterLayout
from pvminer_fast.models.kernel_choice import Kernels, choose_kernels
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.precision import choose_dtype, free_memory
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks
from pvminer_kernels.probe import Probe


@dataclass(frozen=True)
class Setup:
    """The same on every rank."""

    config: Config
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    adapter: AdapterLayout | None
    memory_model: MemoryModel
    free_memory: float
    per_node: int
    gpu: Gpu | None  # the first rank's, so that all arrange a step alike

    @classmethod
    def resolve(
        cls,
        config: Config,
        model_config: Any,
        adapter_config: dict[str, Any] | None = None,
        kernels: Kernels | None = None,
        nf4: bool = False,
    ) -> Self:
        """`model_config` is the transformers config. `kernels`, if given, are used without a probe."""
        training, device = config.training, ranks.device()
        shape = ModelShape.from_config(model_config.to_dict())
        adapter = AdapterLayout.resolve(shape, config.lora, adapter_config)
        rank = adapter.rank if adapter else None
        dtype = choose_dtype(training.precision, device, training.kernels)
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # addressed to kernel authors
        kernels = kernels or choose_kernels(training.kernels, Probe(device, dtype), shape, rank)
        memory = min(ranks.from_all(free_memory(device) / (1 if device.type == "cuda" else ranks.local_count())))
        model = MemoryModel(shape, rank, ranks.count(), dtype.itemsize, fused=kernels.layers == "triton", nf4=nf4)
        per_node, gpu = ranks.per_node(), ranks.from_all(_gpu(device))[0]
        model = model.placed(config, memory, per_node)
        return cls(config, device, dtype, kernels, adapter, model, memory, per_node, gpu)

    @property
    def shards_weights(self) -> bool:
        return self.memory_model.shard_weights

    @property
    def zero_holds_model(self) -> bool:
        """Frozen weights that stay whole on each rank are kept away from ZeRO-3."""
        return self.shards_weights or self.adapter is None

    @cached_property
    def arranger(self) -> Arranger:
        return Arranger(self.config.training, self.memory_model, self.free_memory, self.gpu, self.per_node)

    @property
    def uses_graphs(self) -> bool:
        training = self.config.training
        possible = self.device.type == "cuda" and self.kernels.attention == "triton" and not self.zero_holds_model
        return (
            possible and self.memory_model.shape.replayable and training.cuda_graphs and training.recompute is not True
        )


def _gpu(device: torch.device) -> Gpu | None:
    return (known_gpu(torch.cuda.get_device_name(device)) or OTHER_GPU) if device.type == "cuda" else None
