"""Driving the decoder with ids, and transformers' `generate` to hold it against."""

import numpy as np
import torch

from pvminer_fast.batching.tokens import Answer
from pvminer_fast.inference.drafts import Drafter
from pvminer_fast.inference.rows import Request, Row, noise

PIECES = [chr(0x400 + token) for token in range(500)]


def generate(model, ids, limit, stops):
    ids = torch.tensor([ids], device=model.device)
    settings = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": list(stops) or None, "pad_token_id": 0}
    reply = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()
    return (reply[:-1], True) if reply[-1] in stops else (reply, False)


def request(index, instruction, rest, limit, stops=(), samples=None, seed=0):
    prompt = np.array(instruction, np.int32), np.array(rest, np.int32)
    return Request(index, *prompt, [Row(limit, stops, own) for own in noise(seed, prompt, samples, limit)])


def answers(decoder, requests):
    done = sorted(decoder.decode(requests), key=lambda one: one.index)
    return [[(row.answer, row.stopped) for row in one.rows] for one in done]


def drafter_for(known):
    """Knows these answers with every fifth token wrong, so that drafts are both taken and refused."""
    spoilt = ([token if at % 5 < 4 else abs(token - 1) for at, token in enumerate(ids)] for ids in known)
    return Drafter([Answer(np.array([*ids, 0]), np.zeros(len(ids) + 1, np.uint8)) for ids in spoilt] * 3, PIECES)
