"""Refusing a model that LoRA cannot teach to stop.

A base model often ships a chat template whose end token it was never trained on. That token's row of the head is then a
twin of other unused rows, or lies amid all of them, and LoRA leaves the head as it is.
"""

import torch
from torch import Tensor

from pvminer_fast.errors import UserError
from pvminer_fast.models.chat import ChatTemplate
from pvminer_fast.models.families import family_of
from pvminer_fast.models.weights import text_shards

_ROWS = 2048  # read at a time
_ODD = 0.25  # a row this much nearer than is usual to another, or to the mean of all, has not been trained
_ENOUGH = 0.9  # the probability that the token must be able to reach


def check_end_token(chat: ChatTemplate) -> None:
    config = chat.source.config
    family = family_of(config.model_type)
    names = f"{family.embedding if config.tie_word_embeddings else family.head}.weight", f"{family.norm}.weight"
    found = {name: tensors[name] for tensors in text_shards(chat.source) for name in names if name in tensors}
    if len(found) < len(names):
        return
    divisor = getattr(config, family.logit_divisor) if family.logit_divisor else 1
    if is_out_of_reach(found[names[0]], (found[names[1]].float() + family.norm_adds_one) / divisor, chat.end_of_turn):
        token = chat.tokenizer.convert_ids_to_tokens(chat.end_of_turn)
        raise UserError(
            f"model: {chat.source.base_name} was never trained to write `{token}`, which ends a turn in its chat "
            "template, and LoRA cannot teach it that. Use the Instruct model, or train all weights with `lora: null`."
        )


def is_out_of_reach(head: Tensor, gain: Tensor, token: int) -> bool:
    """Whether the token's row is odd, and no hidden state at all could make the token likely.

    After the last norm, whose weight is `gain`, two logits differ by at most |gain (row - other)| sqrt(width).
    """
    gain, total = gain.float() * len(gain) ** 0.5, torch.zeros(len(gain))
    row, gaps = head[token] * gain, []
    for rows in head.split(_ROWS):
        offsets = (rows * gain).sub_(row)
        gaps.append(offsets.norm(dim=1))
        total += offsets.sum(0)
    to_each, to_mean = torch.cat(gaps), total.norm() / (len(head) - 1)
    to_each[token] = torch.inf
    others = max(to_each.neg().exp().sum(), (len(head) - 1) * to_mean.neg().exp())  # the second by Jensen's inequality
    return bool(min(to_each.min(), to_mean) < _ODD * to_each.median() and 1 / (1 + others) < _ENOUGH)
