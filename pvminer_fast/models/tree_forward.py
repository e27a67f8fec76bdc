"""Running a transformers decoder over many sequences laid out as one, by giving it our attention function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from pvminer_fast.models.attention_arguments import check_arguments

NAME = "prefix_tree"
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]  # of the layer, [tokens, heads, size] thrice, the scale


def _attention(
    module: Any,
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
    return attend(module.layer_idx, *tensors, scaling).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)


def run_decoder(decoder: Any, inputs: Tensor, attend: Attend) -> Tensor:
    """Each token's last hidden state. `inputs` holds the tokens and their positions."""
    tokens, positions = inputs[:, None]
    return decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend).last_hidden_state.squeeze(
        0
    )
