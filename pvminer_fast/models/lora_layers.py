"""Routing a decoder's projections through the fused LoRA blocks."""

from functools import partial
from typing import Any

from torch import Tensor

from pvminer_fast.models.adapter import AdapterLayout, Factors
from pvminer_fast.models.families import Group
from pvminer_fast.models.nf4 import frozen_matrix
from pvminer_kernels import Backend, lora_mlp, lora_projections
from pvminer_kernels.lora import Frozen


class LoraLayers:
    """Takes over the `forward` of the adapted modules. The modules, and their weights, stay where they are."""

    def __init__(self, decoder: Any, layout: AdapterLayout, backend: Backend) -> None:
        self._layout, self._backend = layout, backend
        self._factors: Factors = {}
        self._waiting: dict[str, Tensor] = {}
        self._family = family = layout.shape.family
        for index, group in layout.groups:
            layer = decoder.layers[index]
            modules = [layer.get_submodule(name) for name in group]
            for name, module in zip(group, modules, strict=True):
                module.forward = partial(self._project, index, group, modules, name)
            if group == family.mlp_in and (index, family.mlp_out) in layout.groups:
                modules = [layer.get_submodule(name) for name in family.mlp_in + family.mlp_out]
                layer.get_submodule(family.mlp).forward = partial(self._mlp, index, modules)

    def bind(self, flat: Tensor, *, in_place: bool = False) -> None:
        """Use these weights until the next call, in recomputed layers too.

        `in_place` scales B within `flat`, so that a CUDA graph reads whatever is bound there later.
        """
        self._factors, self._waiting = {}, {}  # first, so that no autograd node of an earlier pass is reused
        scale = Tensor.mul_ if in_place else Tensor.mul
        self._factors = self._layout.split(flat, lambda b: scale(b, self._layout.scale))

    def _project(self, layer: int, group: Group, modules: list[Any], name: str, inputs: Tensor) -> Tensor:
        """The first projection of a group to be called computes all of them, and the others collect their result."""
        if name not in self._waiting:
            weights, biases = list(map(frozen_matrix, modules)), [module.bias for module in modules]
            bs = [self._factors[layer, member] for member in group]
            outputs = lora_projections(inputs, weights, biases, self._factors[layer, group], bs)
            self._waiting = dict(zip(group, outputs, strict=True))
        return self._waiting.pop(name)

    def _mlp(self, layer: int, modules: list[Any], inputs: Tensor) -> Tensor:
        first, second = self._family.mlp_in, self._family.mlp_out
        weights, bs = list(map(frozen_matrix, modules)), [self._factors[layer, name] for name in first + second]
        a_in = self._factors[layer, first]
        if len(first) == 1:  # gate and up are the halves of one weight, and share their A
            weights[:1], bs[:1] = (partial(_half, weights[0], at) for at in range(2)), bs[0].chunk(2)
            a_in = a_in.repeat(2, 1)
        return lora_mlp(inputs, weights, a_in, self._factors[layer, second], bs, self._backend, self._family.activation)


def _half(weight: Frozen, place: int) -> Tensor:
    """Taken anew each time, as a view would keep a sharded weight gathered."""
    return (weight if isinstance(weight, Tensor) else weight()).chunk(2)[place]
