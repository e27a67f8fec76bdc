"""Running a transformers decoder over many sequences laid out as one, by giving it our attention and recurrence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from pvminer_fast.models import delta_net
from pvminer_fast.models.attention_arguments import check_arguments
from pvminer_fast.models.families import family_of

NAME = "prefix_tree"


@dataclass(frozen=True, eq=False)
class Attend:
    """How the tokens of one pass see those before them. transformers hands it down to each layer."""

    attention: Callable[..., Tensor]  # of the layer, [tokens, heads, size] thrice, and the keywords given below
    recurrence: delta_net.Recur
    read: Tensor | None = None  # the tokens that go through the whole last layer, unless all do


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Attend,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    check_arguments(mask, others)
    # Under autocast, RoPE leaves queries and keys in fp32.
    tensors = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    output = attend.attention(
        module.layer_idx, *tensors, window=sliding_window, scale=scaling, sinks=s_aux, cap=softcap
    )
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, _attention)


def take_over(model: Any) -> None:
    """From here on, the model runs only through `run_decoder`."""
    model.set_attn_implementation(NAME)
    name = family_of(model.config.model_type).recurrent
    for module in (getattr(layer, name) for layer in model.get_decoder().layers if hasattr(layer, name)):
        module.forward = partial(delta_net.forward, module)


def run_decoder(decoder: Any, inputs: Tensor, attend: Attend) -> Tensor:
    """What the head multiplies, for each token. `inputs` holds the tokens and their positions."""
    (tokens, positions), divisor = inputs[:, None], family_of(decoder.config.model_type).logit_divisor
    output = decoder(input_ids=tokens, position_ids=positions, use_cache=False, attend=attend)
    hidden = output.last_hidden_state.squeeze(0)
    return hidden / getattr(decoder.config, divisor) if divisor else hidden
