"""LoRA weights as one flat tensor, and their PEFT form on disk.

ZeRO-3 spends host time on every trainable parameter, and PEFT makes fourteen a layer. Here there is one in all.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pvminer_fast.config import DEFAULT_ALPHA, DEFAULT_RANK, LoraConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.families import Group
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ADAPTER_WEIGHTS

_UNSUPPORTED = (
    "use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save", "layers_to_transform", "lora_bias",
    "layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens", "fan_in_fan_out",
    "arrow_config", "use_bdlora", "kasa_config", "monteclora_config",
)  # fmt: skip
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")  # of `init_lora_weights`


@dataclass(frozen=True)
class AdapterLayout:
    """The flat tensor holds every group's A for all layers, then every projection's B for all layers."""

    shape: ModelShape
    rank: int
    alpha: float
    projections: tuple[str, ...]
    rslora: bool = False

    @classmethod
    def resolve(cls, shape: ModelShape, lora: LoraConfig | None, saved: Mapping[str, Any] | None) -> Self | None:
        """From the config's `lora`, and the `adapter_config.json` of the adapter that is trained further, if any."""
        if saved is None:
            return (
                cls(shape, lora.rank or DEFAULT_RANK, lora.alpha or DEFAULT_ALPHA, shape.family.projections)
                if lora
                else None
            )
        if lora is None:
            raise UserError("lora: null contradicts `model`, which is an adapter. Merge it with `pvminer-fast export`.")
        targets = saved.get("target_modules")
        if not isinstance(targets, list):
            raise UserError("model: the adapter's `target_modules` must be a list. Merge it with PEFT and train that.")
        used = [key for key in _UNSUPPORTED if saved.get(key)]
        used += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if saved.get(key, plain) != plain]
        if str(saved.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
            used.append("init_lora_weights")  # the others also change the base weights
        if used:
            raise UserError(f"model: the adapter's `{used[0]}` is not supported. Merge it with PEFT and train that.")
        for key, given, own in (("rank", lora.rank, saved["r"]), ("alpha", lora.alpha, saved["lora_alpha"])):
            if given not in (None, own):
                raise UserError(f"lora.{key} is {given:g}, but the adapter in `model` has {own:g}. Remove the key.")
        endings = {target.rpartition(".")[2] for target in targets}
        projections = tuple(name for name in shape.family.projections if name.rpartition(".")[2] in endings)
        return cls(shape, saved["r"], saved["lora_alpha"], projections, bool(saved.get("use_rslora")))

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @property
    def groups(self) -> list[Group]:
        return [
            kept
            for group in self.shape.family.groups
            if (kept := tuple(name for name in group if name in self.projections))
        ]

    def _shapes(self) -> list[tuple[int, int, int]]:
        sizes, layers = dict(zip(self.shape.family.projections, self.shape.projections, strict=True)), self.shape.layers
        a_shapes = [(layers, len(group) * self.rank, sizes[group[0]][0]) for group in self.groups]
        return a_shapes + [(layers, sizes[name][1], self.rank) for name in self.projections]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def split(self, flat: Tensor) -> tuple[dict[Group, Tensor], dict[str, Tensor]]:
        """Views: A as [layers, projections x rank, inputs] by group, and B as [layers, outputs, rank] by name."""
        shapes = self._shapes()
        views = (part.view(shape) for part, shape in zip(flat.split(list(map(math.prod, shapes))), shapes, strict=True))
        return {group: next(views) for group in self.groups}, {name: next(views) for name in self.projections}

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views under PEFT's names."""
        stacked, bs = self.split(flat)
        views = {}
        for group, a_stack in stacked.items():
            for name, a in zip(group, a_stack.chunk(len(group), dim=1), strict=True):
                for layer in range(self.shape.layers):
                    prefix = f"base_model.model.{self.shape.family.path(layer, name)}"
                    views[f"{prefix}.lora_A.weight"], views[f"{prefix}.lora_B.weight"] = a[layer], bs[name][layer]
        return views

    def initial(self, seed: int) -> Tensor:
        """PEFT's default: A uniform within 1 / sqrt(inputs), and B zero."""
        flat, generator = torch.zeros(self.size), torch.Generator().manual_seed(seed)
        for a in self.split(flat)[0].values():
            a.uniform_(-(a.shape[2] ** -0.5), a.shape[2] ** -0.5, generator=generator)
        return flat

    def flatten(self, state: Mapping[str, Tensor]) -> Tensor:
        flat = torch.empty(self.size)
        views = self.named(flat)
        for name in sorted(views.keys() | state.keys()):
            if name not in views or name not in state or state[name].shape != views[name].shape:
                raise UserError(f"model: the adapter's weight {name} does not fit LoRA on this base model.")
            views[name].copy_(state[name].detach())
        return flat

    def load(self, folder: Path) -> Tensor:
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise UserError(f"model: {folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with PEFT.")
        return self.flatten(load_file(folder / ADAPTER_WEIGHTS))

    def save(self, flat: Tensor, folder: Path, base_name: str) -> None:
        import peft

        peft.LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base_name,
            r=self.rank,
            lora_alpha=int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            use_rslora=self.rslora,
            target_modules=[name.rpartition(".")[2] for name in self.projections],
            inference_mode=True,
        ).save_pretrained(str(folder))
        state = {name: view.clone() for name, view in self.named(flat.cpu()).items()}
        save_file(state, folder / ADAPTER_WEIGHTS, {"format": "pt"})
