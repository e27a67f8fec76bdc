"""A base model's weights with its adapter added in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pvminer_fast.config import LoraConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import file_stamp
from pvminer_fast.models import liger, norms
from pvminer_fast.models.adapter import AdapterLayout
from pvminer_fast.models.kernel_choice import decoding_checks, require, wants_triton
from pvminer_fast.models.lora_layers import LoraLayers
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.peft_files import ADAPTER_WEIGHTS, lora_names
from pvminer_fast.models.precision import choose_dtype
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.weights import load_base, text_shards
from pvminer_kernels import Backend
from pvminer_kernels.probe import Probe

_ONE_GPU_SHARE = 0.6  # of its memory for weights; the rest is for keys and values


def _layout(source: ModelSource) -> AdapterLayout:
    layout = AdapterLayout.resolve(ModelShape.from_config(source.settings), LoraConfig(), source.adapter_config)
    assert layout is not None
    return layout


class Merger:
    """From a base weight's name and value to its value with the adapter, in fp32 where that changes it."""

    def __init__(self, source: ModelSource) -> None:
        self.factors: dict[str, list[Tensor]] = {}  # A and B, by the name of the weight that they change
        if source.adapter:
            layout = _layout(source)
            shape = layout.shape
            tensors, self._scale = layout.named(layout.load(source.adapter)), layout.scale
            for target in layout.targets:
                self.factors[f"{shape.path(*target)}.weight"] = [tensors[name] for name in lora_names(shape, *target)]

    def __call__(self, name: str, weight: Tensor) -> Tensor:
        if name not in self.factors:
            return weight
        a, b = (factor.to(weight.device) for factor in self.factors[name])
        return torch.addmm(weight.float(), b, a, alpha=self._scale)


def fits_one_gpu(source: ModelSource, precision: str) -> bool:
    """By the first GPU's whole memory, as asking for its free memory would take some."""
    width = 4 if precision == "fp32" else 2
    weights = MemoryModel(ModelShape.from_config(source.settings), 1, width=width, nf4=source.in_nf4).weights()
    return weights <= _ONE_GPU_SHARE * torch.cuda.get_device_properties(0).total_memory


class MergedModel:
    """For prediction: on `place`; or on one GPU if it fits, else layer by layer over all of them, else on the CPU.

    Weights in NF4 cannot take an adapter in. They stay on one device, and the adapter runs beside them as in training.
    """

    def __init__(
        self,
        source: ModelSource,
        precision: str,
        kernels: str = "auto",
        place: str | None = None,
        check: Callable[[Any], None] | None = None,
    ) -> None:
        """`check` sees the base as it will run, before any adapter."""
        device = torch.device(place or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.index is not None and device.type == "cuda":
            torch.cuda.set_device(device)
        dtype, shape = choose_dtype(precision, device, kernels), ModelShape.from_config(source.config.to_dict())
        self.backend: Backend = "triton" if wants_triton(kernels, device, "predict.kernels") else "torch"
        if self.backend == "triton":
            require(decoding_checks(Probe(device, dtype), shape), (device, dtype, shape), "Give --kernels torch")
        spread = (
            place is None and torch.cuda.device_count() > 1 and not (source.in_nf4 or fits_one_gpu(source, precision))
        )
        self.model = load_base(source, dtype, "balanced" if spread else {"": device}).requires_grad_(False)
        if any(weight.is_meta for weight in self.model.parameters()):
            raise UserError(f"model: {source.base_name} does not fit in these GPUs. Use more, or --endpoint.")
        if self.backend == "triton" and device.type == "cuda" and not spread:  # Liger launches on the current GPU
            norms.install(self.model.get_decoder(), shape.family, fused=True)
            liger.install(self.model.get_decoder(), shape.family, swiglu=not source.in_nf4)
        if check:
            check(self.model)
        self._beside = None
        if source.in_nf4 and source.adapter:
            layout = _layout(source)
            flat = torch.empty(layout.size, dtype=dtype, device=device)
            self._beside = LoraLayers(self.model.get_decoder(), layout, self.backend), flat
        self._changed: set[str] = set()  # the weights that are not the base's own
        self._base, self._adapter = _base_state(source), object()
        self.become(source)

    def become(self, source: ModelSource) -> bool:
        """Take another adapter in place of this one, if it has the same base. The weights stay where they are."""
        if _base_state(source) != self._base:
            return False
        if (adapter := _adapter_state(source)) != self._adapter:
            self._adapter = object()  # equal to none, should the merge fail halfway
            if self._beside and source.adapter:
                layers, flat = self._beside
                layers.bind(flat.copy_(_layout(source).load(source.adapter)), in_place=True)
            else:
                self._merge(source)
            self._adapter = adapter
        return True

    def _merge(self, source: ModelSource) -> None:
        """Each weight is merged in fp32 from its file, as `export` does, and so never carries an earlier rounding."""
        merge, weights = Merger(source), dict(self.model.named_parameters())
        changed = self._changed | merge.factors.keys()
        self._changed = set(changed)
        for tensors in text_shards(source):
            for name in changed & tensors.keys():
                weights[name].copy_(merge(name, tensors[name].to(weights[name].device)))
                changed.remove(name)
        if changed:
            raise UserError(f"model: the files of {source.base_name} have no weight named {min(changed)}.")


def _adapter_state(source: ModelSource) -> object:
    return source.adapter and (source.adapter, source.adapter_config, file_stamp(source.adapter / ADAPTER_WEIGHTS))


def _base_state(source: ModelSource) -> object:
    """An adapter changes the base if it brings embeddings of its own, or runs beside it in another layout."""
    files = [(path, file_stamp(path)) for path in source.fetch_weights()]
    beside = source.in_nf4 and (source.adapter and _layout(source),)
    return source.settings, files, _adapter_state(source) if source.changed_settings else None, beside
