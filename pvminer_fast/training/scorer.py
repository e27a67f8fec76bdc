"""The module that the engine trains: a transformers model run over a prefix tree, then the fused head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from pvminer_fast.batching.edges import Edges
from pvminer_fast.training import liger
from pvminer_fast.training.graphs import DecoderGraphs
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.lora_layers import LoraLayers
from pvminer_kernels import TreeLayout, tree_attention
from pvminer_kernels.backend import send
from pvminer_kernels.norm import rms_normalize

HeadFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden, weight and targets


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Any, **_: Any
) -> tuple[Tensor, None]:
    tensors = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(*tensors, scale=scaling).unsqueeze(0), None


AttentionInterface.register("prefix_tree", _attention)


def _normalize(norm: Any, fused: bool, hidden: Tensor) -> Tensor:
    """On a GPU, PyTorch's fused kernel takes less time than Liger's, on the device and on the host."""
    if fused:
        return nn.functional.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
    return norm.weight * rms_normalize(hidden, norm.variance_epsilon)


def _decode(decoder: Any, inputs: Tensor, layout: TreeLayout, **kernels: Any) -> Tensor:
    tokens, positions = inputs[:, None]
    attend = partial(tree_attention, layout=layout, **kernels)
    output = decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
    return output.last_hidden_state.squeeze(0)


def tree_hidden(decoder: Any, edges: Edges, device: torch.device, **kernels: Any) -> Tensor:
    """The last hidden state before each edge, from a transformers decoder whose attention is `prefix_tree`.

    `kernels` are passed on to `tree_attention`.
    """
    tree = edges.tree
    inputs, layout = np.stack([tree.tokens, tree.positions]), TreeLayout(torch.from_numpy(tree.subtree_end), device)
    return _decode(decoder, send(inputs, device), layout, **kernels).index_select(0, send(edges.parents, device))


class Scorer(nn.Module):
    """Unless ZeRO-3 is to hold the model, it is no submodule, and so ZeRO-3 spends nothing on its frozen weights."""

    model: Any

    def __init__(self, model: Any, setup: Setup) -> None:
        super().__init__()
        self.setup, self.recomputed = setup, 0
        (super().__setattr__ if setup.zero_holds_model else self.__dict__.__setitem__)("model", model)
        layout, kernels, device = setup.adapter, setup.kernels, setup.device
        self.graphs = DecoderGraphs(self._decode_with, setup) if setup.uses_graphs else None
        decoder = model.model
        model.config._attn_implementation = "prefix_tree"
        model.requires_grad_(layout is None)
        # ZeRO-3 gathers a weight when the module that owns it is called.
        model.lm_head.forward = lambda hidden, targets, head: head(hidden, model.lm_head.weight, targets)
        for module in decoder.modules():
            if isinstance(module, type(decoder.norm)):
                module.forward = partial(_normalize, module, kernels.uses_liger(device))
        if kernels.uses_liger(device):
            liger.install(decoder, swiglu=layout is None)
        self.lora = LoraLayers(decoder, layout, kernels.layers) if layout else None
        self.adapter = nn.Parameter(torch.zeros(layout.size, dtype=model.dtype, device=device)) if layout else None
        for index, layer in enumerate(decoder.layers):
            layer.forward = partial(self._run_layer, index, layer.forward)

    def _run_layer(self, index: int, forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        if index < self.recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **keywords)
        return forward(*arguments, **keywords)

    def _decode_with(self, adapter: Tensor, inputs: Tensor, layout: TreeLayout) -> Tensor:
        """What a CUDA graph records. It has no trunk kernel, as trees of one size differ in their trunk's length."""
        assert self.lora
        self.lora.bind(adapter)
        return _decode(self.model.model, inputs, layout, backend=self.setup.kernels.attention)

    def forward(self, edges: Edges, head: HeadFunction) -> Tensor:
        """What `head` makes of the edges."""
        model, kernels, device = self.model, self.setup.kernels, self.setup.device
        self.recomputed = self.setup.recomputed_layers(len(edges.tree.tokens))
        replayed = self.graphs(self.adapter, edges.tree) if self.graphs and self.adapter is not None else None
        if replayed is not None:
            hidden = replayed.index_select(0, send(edges.parents, device))
        else:
            if self.lora and self.adapter is not None:
                self.lora.bind(self.adapter)
            hidden = tree_hidden(model.model, edges, device, backend=kernels.attention, trunk_kernel=kernels.trunk)
        return model.lm_head(hidden, send(edges.targets, device), head)
