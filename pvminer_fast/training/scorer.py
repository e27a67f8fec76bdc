"""The module that the engine trains: a transformers model run over a prefix tree, then the fused head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.hidden import TreePass, tree_hidden
from pvminer_fast.batching.sharing import Part
from pvminer_fast.models import liger, norms, tree_forward
from pvminer_fast.models.last_layer import LastLayer
from pvminer_fast.models.lora_layers import LoraLayers
from pvminer_fast.training import ranks
from pvminer_fast.training.graphs import DecoderGraphs
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.shared_keys import SharedKeys
from pvminer_kernels.backend import send

HeadFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden, weight and targets


class Scorer(nn.Module):
    """Unless ZeRO-3 is to hold the model, it is no submodule, and so ZeRO-3 spends nothing on its frozen weights."""

    model: Any
    _decoder: Any
    _lm_head: Any

    def __init__(self, model: Any, setup: Setup) -> None:
        super().__init__()
        self.setup, self.recomputed = setup, 0
        (super().__setattr__ if setup.zero_holds_model else self.__dict__.__setitem__)("model", model)
        layout, kernels, device = setup.adapter, setup.kernels, setup.device
        self.graphs = DecoderGraphs(self._decode_with, setup) if setup.uses_graphs else None
        family = setup.memory_model.shape.family
        decoder, lm_head = model.get_submodule(family.decoder), model.get_submodule(family.head)
        vars(self).update(_decoder=decoder, _lm_head=lm_head)  # not as submodules, for the same reason
        tree_forward.take_over(model)
        model.requires_grad_(layout is None)
        # ZeRO-3 gathers a weight when the module that owns it is called.
        lm_head.forward = lambda hidden, targets, head: head(hidden, lm_head.weight, targets)
        norms.install(decoder, family, fused=kernels.uses_liger(device))
        if kernels.uses_liger(device):
            liger.install(decoder, family, swiglu=layout is None)
        self.lora = LoraLayers(decoder, layout, kernels.layers) if layout else None
        self.adapter = nn.Parameter(torch.zeros(layout.size, dtype=model.dtype, device=device)) if layout else None
        self._last = LastLayer(decoder, setup.memory_model.shape).index
        self._keys: SharedKeys | None = None
        for index, layer in enumerate(decoder.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)

    def _run_layer(self, index: int, forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        if index < self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
        return forward(*arguments, **keywords)

    def _decode_with(self, adapter: Tensor, tree: TreePass, keys: SharedKeys | None) -> Tensor:
        """What a CUDA graph records. It has no trunk kernel, as trees of one size differ in their trunk's length."""
        assert self.lora
        self.lora.bind(adapter)
        shared = keys.for_pass(first=True) if keys else None
        return tree.run(self._decoder, self._last, shared, backend=self.setup.kernels.attention)

    def _shared_keys(self, part: Part) -> Callable[..., Tensor]:
        keys = self._keys if part.place else SharedKeys(ranks.team(part.team))
        assert keys
        self._keys = keys if part.place < part.passes - 1 else None
        return keys.for_pass(first=not part.place)

    def forward(self, edges: Edges, head: HeadFunction) -> Tensor:
        """What `head` makes of the edges."""
        kernels, device, part = self.setup.kernels, self.setup.device, edges.part
        self.recomputed = self.setup.arranger.recomputed_in(edges)
        replayed = self.graphs(self.adapter, edges) if self.graphs and self.adapter is not None else None
        if replayed is not None:
            hidden = replayed.index_select(0, send(edges.parents, device))
        else:
            if self.lora and self.adapter is not None:
                self.lora.bind(self.adapter)
            options = {"backend": kernels.attention, "trunk_kernel": kernels.trunk, "last": self._last}
            hidden = tree_hidden(self._decoder, edges, device, shared=part and self._shared_keys(part), **options)
        return self._lm_head(hidden, send(edges.targets, device), head)
