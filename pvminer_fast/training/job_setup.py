"""The `auto` settings, resolved for this hardware before any weights load."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch

from pvminer_fast.config import Config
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

    @classmethod
    def resolve(
        cls,
        config: Config,
        model_config: Any,
        adapter_config: dict[str, Any] | None = None,
        kernels: Kernels | None = None,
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
        model = MemoryModel(shape, rank, ranks.count(), dtype.itemsize, fused=kernels.layers == "triton")
        return cls(config, device, dtype, kernels, adapter, model.placed(config, memory), memory)

    @property
    def shards_weights(self) -> bool:
        return self.memory_model.shard_weights

    @property
    def zero_holds_model(self) -> bool:
        """Frozen weights that stay whole on each rank are kept away from ZeRO-3."""
        return self.shards_weights or self.adapter is None

    def token_budget(self, instruction: int) -> int:
        training = self.config.training
        if training.tokens_per_micro_batch != "auto":
            return training.tokens_per_micro_batch
        return self.memory_model.token_budget(self.free_memory, instruction, training.recompute)

    def recomputed_layers(self, tokens: int) -> int:
        return self.memory_model.recomputed_layers(self.free_memory, tokens, self.config.training.recompute)

    @property
    def uses_graphs(self) -> bool:
        training = self.config.training
        possible = self.device.type == "cuda" and self.kernels.attention == "triton" and not self.zero_holds_model
        return possible and training.cuda_graphs and training.recompute is not True
