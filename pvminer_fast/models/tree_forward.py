"""Running a transformers decoder over a prefix tree, by giving it our attention function."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from pvminer_fast.models.attention_arguments import check_arguments
from pvminer_kernels import TreeLayout, tree_attention

NAME = "prefix_tree"


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Any,
    **others: Any,
) -> tuple[Tensor, None]:
    check_arguments(mask, others)
    # Under autocast, RoPE leaves queries and keys in fp32.
    tensors = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(*tensors, scale=scaling).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)


def decode_tree(decoder: Any, inputs: Tensor, layout: TreeLayout, **kernels: Any) -> Tensor:
    """Each node's last hidden state. `inputs` holds the tokens and their depths; `kernels` go to `tree_attention`."""
    tokens, positions = inputs[:, None]
    attend = partial(tree_attention, layout=layout, **kernels)
    output = decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
    return output.last_hidden_state.squeeze(0)
