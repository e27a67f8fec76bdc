"""In the last layer, a token that the head does not read needs only its key and value.

transformers' own code still adds the residuals. For such a token it is given zeros in place of the blocks' output.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from pvminer_fast.models.shapes import ModelShape


def spread_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_put_((places,), rows)


class LastLayer:
    """Runs the output projection and the MLP on the tokens that the pass's `attend.read` lists, if it has any."""

    def __init__(self, decoder: Any, shape: ModelShape) -> None:
        self.index, layer = len(decoder.layers) - 1, decoder.layers[-1]
        self._read: Tensor | None = None
        layer.forward = partial(self._run_layer, layer.forward)
        family = shape.family
        output = family.attention_out if shape.stack[-1].attention else family.recurrent_out
        for module in map(layer.get_submodule, (*output, family.mlp)):
            module.forward = partial(self._run_block, module.forward)

    def _run_layer(self, forward: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        self._read = getattr(keywords.get("attend"), "read", None)
        return forward(*arguments, **keywords)

    def _run_block(self, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        if self._read is None:
            return forward(hidden)
        output = forward(hidden.index_select(1, self._read))
        rows, *scores = output if isinstance(output, tuple) else [output]  # experts may add their router's
        whole = spread_rows(rows.squeeze(0), self._read, hidden.shape[1]).unsqueeze(0)
        return (whole, *scores) if scores else whole
