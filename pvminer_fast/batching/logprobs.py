"""The tree and the fused head for a training loop of the user's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.batching.edges import Side, build_edges
from pvminer_fast.batching.hidden import tree_hidden
from pvminer_fast.errors import UserError
from pvminer_fast.models.held import HeldModel
from pvminer_fast.models.source import short_rope_length
from pvminer_kernels import Backend, token_logprobs
from pvminer_kernels.backend import send


def answer_logprobs(
    model: Any, prompts: Sequence[Sequence[int]], answers: Sequence[Sequence[int]], backend: Backend = "auto"
) -> list[Tensor]:
    if len(prompts) != len(answers):
        raise UserError(f"Give a prompt for each answer. There are {len(prompts)} prompts and {len(answers)} answers.")
    held, sides = HeldModel.of(model), []
    most = short_rope_length(held.decoder.config)
    for index, pair in enumerate(zip(prompts, answers, strict=True)):
        prompt, answer = (_as_ids(ids, len(held.head), index) for ids in pair)
        if not len(prompt):
            raise UserError(f"Prompt {index} is empty. An answer's first token needs a token before it.")
        if most and len(prompt) + len(answer) - 1 > most:
            raise UserError(f"Prompt and answer {index} are over {most} tokens, past which the model's RoPE changes.")
        sides.append(Side(prompt, answer, np.arange(len(answer))))
    edges, device = build_edges(sides), held.head.device
    hidden = tree_hidden(held, edges, device, backend=backend)
    with torch.autocast(device.type, enabled=False):
        logprobs = token_logprobs(
            hidden.to(held.head.dtype), held.head, send(edges.targets, device), backend, held.logit_cap
        )
    return list(logprobs.float()[send(edges.rows, device)].split(np.diff(edges.offsets).tolist()))


def _as_ids(ids: Any, vocabulary: int, index: int) -> np.ndarray:
    array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    if array.ndim != 1 or (
        array.size and (array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() < vocabulary)
    ):
        raise UserError(f"Prompt and answer {index} must each be a list of token ids from 0 to {vocabulary - 1}.")
    return array.astype(np.int32)
