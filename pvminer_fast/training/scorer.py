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
from pvminer_fast.training.adapter import AdapterLayout
from pvminer_fast.training.kernel_choice import Kernels
from pvminer_fast.training.lora_layers import LoraLayers
from pvminer_kernels import Backend, TreeLayout, tree_attention
from pvminer_kernels.attention.trunk import TrunkKernel
from pvminer_kernels.backend import send

HeadFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden, weight and targets


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Any, **_: Any
) -> tuple[Tensor, None]:
    tensors = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(*tensors, scale=scaling).unsqueeze(0), None


AttentionInterface.register("prefix_tree", _attention)


def tree_hidden(
    decoder: Any, edges: Edges, device: torch.device, backend: Backend = "auto", trunk_kernel: TrunkKernel | None = None
) -> Tensor:
    """The last hidden state before each edge, from a transformers decoder whose attention is `prefix_tree`."""
    tree = edges.tree
    tokens, positions = send(np.stack([tree.tokens, tree.positions])[:, None], device)
    layout = TreeLayout(torch.from_numpy(tree.subtree_end), device)
    attend = partial(tree_attention, layout=layout, backend=backend, trunk_kernel=trunk_kernel)
    hidden = decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend).last_hidden_state
    return hidden.squeeze(0).index_select(0, send(edges.parents, device))


class Scorer(nn.Module):
    """With `shard_model` false, the model is no submodule, and so ZeRO-3 spends nothing on its frozen weights."""

    def __init__(
        self, model: Any, layout: AdapterLayout | None, kernels: Kernels, device: torch.device, shard_model: bool
    ) -> None:
        super().__init__()
        self.kernels, self.device, self.recomputed = kernels, device, 0
        (super().__setattr__ if shard_model else self.__dict__.__setitem__)("model", model)
        decoder = model.model
        model.config._attn_implementation = "prefix_tree"
        model.requires_grad_(layout is None)
        # ZeRO-3 gathers a weight when the module that owns it is called.
        model.lm_head.forward = lambda hidden, targets, head: head(hidden, model.lm_head.weight, targets)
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

    def forward(self, edges: Edges, head: HeadFunction, recomputed: int = 0) -> Tensor:
        """What `head` makes of the edges. The first `recomputed` layers are run again in backward."""
        self.recomputed = recomputed
        if self.lora and self.adapter is not None:
            self.lora.bind(self.adapter)
        model: Any = self.model
        hidden = tree_hidden(model.model, edges, self.device, self.kernels.attention, self.kernels.trunk)
        return model.lm_head(hidden, send(edges.targets, self.device), head)
