"""The start-up check of a loaded model: its log-probs on a small tree, against transformers' own forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvminer_fast.batching.edges import Edges, Side, build_edges
from pvminer_fast.errors import UserError
from pvminer_fast.models import tree_forward

# The mean difference that is allowed, as a share of the log-probs' spread, by the bytes of a value. Rounding to 16 bits
# adds up over the layers, so there the check finds only large faults.
_ALLOWED = {4: 1e-2, 2: 0.25}
_PROMPT, _ANSWER = 12, 12


@contextmanager
def _as_transformers_runs_it(model: Any) -> Iterator[None]:
    """Without the `forward` functions that we have put on its modules."""
    ours = {module: vars(module).pop("forward") for module in model.modules() if "forward" in vars(module)}
    model.set_attn_implementation("eager")  # the only one that has sinks and soft caps everywhere
    try:
        yield
    finally:
        for module, forward in ours.items():
            module.forward = forward
        tree_forward.take_over(model)


@torch.no_grad()
def check_parity(model: Any, logprobs: Callable[[Edges], Tensor], on_any: Callable[[bool], bool] = bool) -> None:
    """`logprobs` gives one for each edge, with no adapter. `on_any` makes several ranks reach one verdict."""
    config, random = model.config, np.random.default_rng(0)
    prompt, *answers = (random.integers(config.vocab_size, size=size) for size in (_PROMPT, _ANSWER, _ANSWER))
    prompt[0] = config.bos_token_id if config.bos_token_id in range(config.vocab_size) else prompt[0]
    ids = torch.from_numpy(np.stack([np.r_[prompt, answer] for answer in answers])).to(model.device)
    with _as_transformers_runs_it(model):
        logits = model(ids[:, :-1], use_cache=False).logits[:, -_ANSWER:].float().cpu()
    wanted = logits.log_softmax(-1).gather(2, ids[:, _PROMPT:, None].cpu()).flatten()
    edges = build_edges([Side(prompt, answer, np.arange(_ANSWER)) for answer in answers])
    difference = (logprobs(edges).cpu()[edges.rows] - wanted).abs().mean().item()
    if on_any(difference > _ALLOWED[model.dtype.itemsize] * max(0.1, wanted.std().item())):
        raise UserError(
            f"model: on a tree, this `{config.model_type}` model's log-probs are {difference:.2g} away from those of "
            "transformers' own forward, so it is not run. Please report this with the output of `pvminer-fast doctor`."
        )
