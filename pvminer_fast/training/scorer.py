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
from pvminer_kernels import TreeLayout, tree_attention

HeadFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of hidden, weight and targets


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Any, **_: Any
) -> tuple[Tensor, None]:
    tensors = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(*tensors, scale=scaling).unsqueeze(0), None


AttentionInterface.register("prefix_tree", _attention)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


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
        tree, kernels, self.recomputed = edges.tree, self.kernels, recomputed
        arrays = tree.tokens, tree.positions, edges.parents, edges.targets
        tokens, positions, parents, targets = send(np.concatenate(arrays), self.device).split(list(map(len, arrays)))
        layout = TreeLayout(torch.from_numpy(tree.subtree_end), self.device)
        if self.lora and self.adapter is not None:
            self.lora.bind(self.adapter)
        model: Any = self.model
        hidden = model.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            use_cache=False,
            attend=partial(tree_attention, layout=layout, backend=kernels.attention, trunk_kernel=kernels.trunk),
        ).last_hidden_state
        return model.lm_head(hidden.squeeze(0).index_select(0, parents), targets, head)
