"""LoRA weights as one flat tensor, and their PEFT form on disk.

ZeRO-3 spends host time on every trainable parameter, and PEFT makes fourteen a layer. Here there is one in all.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pvminer_fast.config import LoraConfig
from pvminer_fast.models import peft_files
from pvminer_fast.models.families import Group
from pvminer_fast.models.multimodal import DECODER
from pvminer_fast.models.peft_files import ADAPTER_WEIGHTS
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.weights import saved_embeddings

# By layer, each group's A as [projections x rank, inputs], and each projection's B as [outputs, rank].
Factors = dict[tuple[int, Group | str], Tensor]


@dataclass(frozen=True)
class AdapterLayout:
    """The flat tensor holds every group's A for all layers, then every projection's B for all layers.
    Where layers differ in a group's members or sizes, those that are alike lie together.

    Where a layer's projection is no target, its A and B are both 0. Each then has no gradient, and stays 0.
    """

    shape: ModelShape
    rank: int
    alpha: float
    targets: frozenset[tuple[int, str]] = field(repr=False)  # layers and projections
    rslora: bool = False

    @classmethod
    def resolve(cls, shape: ModelShape, lora: LoraConfig | None, saved: Mapping[str, Any] | None) -> Self | None:
        """From the config's `lora`, and the `adapter_config.json` of the adapter that is trained further, if any."""
        if (size := peft_files.rank_and_alpha(lora, saved)) is None:
            return None
        options = saved or {"target_modules": "all-linear"}
        return cls(shape, *size, peft_files.targets(options, shape), bool(options.get("use_rslora")))

    @cached_property
    def projections(self) -> tuple[str, ...]:
        adapted = {name for _, name in self.targets}
        return tuple(name for name in self.shape.family.projections if name in adapted)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @cached_property
    def groups(self) -> dict[tuple[int, Group], int]:
        """By layer, the adapted projections that read one input, and its width."""
        return {
            (index, kept): layer.projections[kept[0]][0]
            for group in self.shape.family.groups
            for index, layer in enumerate(self.shape.stack)
            if (kept := tuple(name for name in group if name in self.projections and name in layer.projections))
        }

    @cached_property
    def _stacks(self) -> dict[tuple[Group | str, int, int], list[int]]:
        """The layers that have a group's A, or a projection's B, with so many rows and columns."""
        found = defaultdict[tuple[Group | str, int, int], list[int]](list)
        for (index, group), inputs in self.groups.items():
            found[group, len(group) * self.rank, inputs].append(index)
        for name in self.projections:
            for index, layer in enumerate(self.shape.stack):
                if name in layer.projections:
                    found[name, layer.projections[name][1], self.rank].append(index)
        return found

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(layers) * rows * columns for (_, rows, columns), layers in self._stacks.items()]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def _parts(self, flat: Tensor) -> Iterator[tuple[Group | str, list[int], Tensor]]:
        for ((owner, *size), layers), part in zip(self._stacks.items(), flat.split(self._sizes), strict=True):
            yield owner, layers, part.view(len(layers), *size)

    def split(self, flat: Tensor, change_b: Callable[[Tensor], Tensor] | None = None) -> Factors:
        """Views. `change_b` is applied to many layers' B at once."""
        views: Factors = {}
        for owner, layers, stack in self._parts(flat):
            matrices = (change_b(stack) if change_b and isinstance(owner, str) else stack).unbind()
            views |= {(layer, owner): matrix for layer, matrix in zip(layers, matrices, strict=True)}
        return views

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views under PEFT's names."""
        factors, views = self.split(flat), dict[str, Tensor]()
        for layer, group in self.groups:
            for name, a in zip(group, factors[layer, group].chunk(len(group)), strict=True):
                if (layer, name) in self.targets:
                    views.update(
                        zip(peft_files.lora_names(self.shape, layer, name), (a, factors[layer, name]), strict=True)
                    )
        return views

    def initial(self, seed: int) -> Tensor:
        """PEFT's default: A uniform within 1 / sqrt(inputs), and B zero."""
        flat, generator = torch.zeros(self.size), torch.Generator().manual_seed(seed)
        for a in (stack for owner, _, stack in self._parts(flat) if not isinstance(owner, str)):
            a.uniform_(-(a.shape[2] ** -0.5), a.shape[2] ** -0.5, generator=generator)
        return flat

    def flatten(self, state: Mapping[str, Tensor]) -> Tensor:
        flat = torch.zeros(self.size)
        for name, view in self.named(flat).items():
            view.copy_(state[name].detach())
        return flat

    def load(self, folder: Path) -> Tensor:
        return self.flatten(load_file(folder / ADAPTER_WEIGHTS))

    def save(self, flat: Tensor, folder: Path, source: ModelSource) -> None:
        """`source` is what was trained further. Its targets and whole embeddings, if it has any, are kept."""
        import peft

        names = [name.rpartition(".")[2] for name in self.projections]
        of_text = rf"{re.escape(DECODER)}\..*\.({'|'.join(names)})"  # the names alone would match the vision tower too
        earlier = source.adapter_config or {"target_modules": of_text if self.shape.wrapped_in else names}
        peft.LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=source.base_name,
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            use_rslora=self.rslora,
            inference_mode=True,
            **{key: earlier[key] for key in peft_files.KEPT_OPTIONS if earlier.get(key) is not None},
        ).save_pretrained(str(folder))
        state = {name: view.clone() for name, view in (self.named(flat.cpu()) | saved_embeddings(source)).items()}
        save_file(state, folder / ADAPTER_WEIGHTS, {"format": "pt"})
