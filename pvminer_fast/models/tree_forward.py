"""Running a transformers decoder over many sequences laid out as one, by giving it our attention function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from pvminer_fast.models.attention_arguments import check_arguments
from pvminer_fast.models.families import family_of

NAME = "prefix_tree"
# Of the layer, [tokens, heads, size] thrice, the scale and the sliding window.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Any,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    check_arguments(mask, others)
    # Under autocast, RoPE leaves queries and keys in fp32.
    tensors = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    return attend(module.layer_idx, *tensors, scaling, sliding_window).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)


def run_decoder(decoder: Any, inputs: Tensor, attend: Attend) -> Tensor:
    """What the head multiplies, for each token. `inputs` holds the tokens and their positions."""
    (tokens, positions), divisor = inputs[:, None], family_of(decoder.config.model_type).logit_divisor
    hidden = decoder(
        input_ids=tokens, position_ids=positions, use_cache=False, attend=attend
    ).last_hidden_state.squeeze(0)
    return hidden / getattr(decoder.config, divisor) if divisor else hidden
