"""Attention for many rows that continue one instruction, whose keys and values are held once.

The model sees one flat sequence: the new tokens of some neighbouring rows, end to end. Each token attends to the
instruction and to its own row's tokens so far, and the two parts are merged by their log-sum-exp. Keys are kept and
scores taken in fp32, because Qwen's scores are too large for bf16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from pvminer_fast.models.attention_arguments import check_arguments

NAME = "pvminer_decode"
_GROWTH = 64  # tokens by which the rows' buffers grow at least


class Memory:
    """Keys and values by layer: [kv heads, tokens, size] for the instruction, with [rows] in front for the rows."""

    def __init__(self) -> None:
        self.instruction: dict[int, tuple[Tensor, Tensor]] = {}
        self.clear_rows(0)

    def clear_rows(self, rows: int) -> None:
        self.rows = rows
        self.own: dict[int, list[Tensor]] = {}

    def reserve(self, layer: int, key: Tensor, value: Tensor, width: int) -> list[Tensor]:
        if layer not in self.own:
            self.own[layer] = [part.new_zeros(self.rows, part.shape[1], 0, part.shape[2]) for part in (key, value)]
        if (lacking := width - self.own[layer][0].shape[2]) > 0:
            growth = (0, 0, 0, lacking + max(_GROWTH, width // 4))
            self.own[layer] = [functional.pad(part[: self.rows], growth) for part in self.own[layer]]
        return self.own[layer]

    def move(self, source: int, target: int, width: int) -> None:
        for parts in self.own.values():
            for part in parts:
                part[target, :, :width] = part[source, :, :width]


class Step:
    """Where each token of one forward pass belongs: row `first + r` has `held[r]` tokens and gets `new[r]` more."""

    def __init__(self, memory: Memory, first: int, held: Sequence[int], new: Sequence[int]) -> None:
        self.memory, self.rows = memory, slice(first, first + len(new))
        self.width = max(map(sum, zip(held, new, strict=True)))
        counts, columns = torch.tensor(new), torch.arange(max(new))
        row, column = (columns < counts[:, None]).nonzero(as_tuple=True)
        places = torch.tensor(held)[:, None] + columns
        self.places = places[row, column]
        self.last = counts.cumsum(0) - 1
        padded = torch.minimum((self.last - counts + 1)[:, None] + columns, self.last[:, None])
        mask = torch.where(torch.arange(self.width) > places[:, None, :, None, None], -torch.inf, 0.0)
        self._indices: dict[torch.device, tuple[Tensor, ...]] = {row.device: (row, column, self.places, padded, mask)}

    def indices(self, device: torch.device) -> tuple[Tensor, ...]:
        """Each token's row, column and place; the token at each (row, column); and the additive causal mask."""
        if device not in self._indices:
            self._indices[device] = tuple(index.to(device) for index in self._indices[self.places.device])
        return self._indices[device]


def _weigh(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(scores) @ value, and the scores' log-sum-exp, which is any score less the log of its weight."""
    weights = scores.softmax(-1)
    return weights.to(value.dtype) @ value, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()


def _attend_in_rows(layer: int, query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
    """query: [tokens, kv heads, heads per kv head, size], scaled; key and value: [tokens, kv heads, size]."""
    row, column, place, padded, mask = step.indices(query.device)
    keys, values = (part[step.rows, :, : step.width] for part in step.memory.reserve(layer, key, value, step.width))
    keys[row, :, place], values[row, :, place] = key, value
    grid = query[padded].transpose(1, 2)  # [rows, kv heads, columns, heads per kv head, size]
    scores = grid.flatten(2, 3) @ keys.mT
    scores.view(*grid.shape[:4], -1).add_(mask)
    own, own_mass = (part.view(*grid.shape[:4], -1)[row, :, column] for part in _weigh(scores, values))
    if layer not in step.memory.instruction:
        return own
    keys, values = step.memory.instruction[layer]
    parts = _weigh(query.transpose(0, 1).flatten(1, 2) @ keys.mT, values)
    shared, shared_mass = (part.unflatten(1, (len(query), -1)).transpose(0, 1) for part in parts)
    return own.float().lerp(shared.float(), torch.sigmoid(shared_mass - own_mass))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    step: Step | Memory,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls, with [1, heads, tokens, size]. Given a Memory, the tokens are the instruction."""
    check_arguments(mask, others)
    if isinstance(step, Memory):
        step.instruction[module.layer_idx] = key[0].float().contiguous(), value[0].contiguous()
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return output.transpose(1, 2), None
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    grouped = (query.float() * scaling).unflatten(1, (key.shape[1], -1))
    output = _attend_in_rows(module.layer_idx, grouped, key.float(), value, step)
    return output.flatten(1, 2)[None].to(value.dtype), None


AttentionInterface.register(NAME, _attention)
