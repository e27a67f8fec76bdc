"""From a tree's edges to the hidden states that the head reads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.batching.edges import Edges
from pvminer_fast.models.tree_forward import decode_tree
from pvminer_kernels import TreeLayout
from pvminer_kernels.backend import send


def tree_hidden(decoder: Any, edges: Edges, device: torch.device, **kernels: Any) -> Tensor:
    """The last hidden state before each edge. `kernels` are passed on to `tree_attention`."""
    tree = edges.tree
    inputs, layout = np.stack([tree.tokens, tree.positions]), TreeLayout(torch.from_numpy(tree.subtree_end), device)
    return decode_tree(decoder, send(inputs, device), layout, **kernels).index_select(0, send(edges.parents, device))
