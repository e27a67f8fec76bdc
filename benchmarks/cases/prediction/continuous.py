"""transformers' continuous batching.

`generate_batch` gives every reply one length and cannot read a prefix first, so this drives the manager under it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available, is_flash_attn_4_available

from benchmarks.cases import models
from benchmarks.cases.prediction.method import Decode, Side, measure, timed
from benchmarks.cases.prediction.tasks import Task
from benchmarks.cases.setups import MODELS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder

_FLASH = {3: is_flash_attn_3_available, 2: is_flash_attn_2_available, 4: is_flash_attn_4_available}


def _complete(manager: Any, prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
    names = [manager.add_request(ids, max_new_tokens=length) for ids, length in zip(prompts, lengths, strict=True)]
    replies: dict[str, list[int]] = {}
    while len(replies) < len(names):
        result = manager.get_result(timeout=1)
        if result.error if result else not manager.is_running():
            raise RuntimeError("Continuous batching failed; its error is above.")
        if result:
            replies[result.request_id] = result.generated_tokens
    return [replies[name] for name in names]


def _write(manager: Any, primed: bool, task: Task) -> list[list[int]]:
    if primed and task.instruction and len(task.messages) > 1:  # pages are shared only once they are complete
        _complete(manager, [task.instruction], [1])
    return _complete(manager, [task.instruction + message for message in task.messages], task.lengths)


def batching_options(tokens: int, attention: str, rows: int, page: int, batch: int) -> dict[str, Any]:
    """For a `ContinuousBatchingConfig`. `tokens` is the length of the longest row."""
    pages = tokens // page + 2
    renamed = hasattr(ContinuousBatchingConfig, "page_size")  # not yet in transformers 5.17
    return {
        **({"page_size": page, "auto_switch_to_flash": False} if renamed else {"block_size": page}),
        "max_batch_tokens": batch,
        "max_requests_per_batch": rows,
        "max_blocks_per_request": pages + pages % 2 if attention.startswith("flash") else 0,
        "num_blocks": None if device.ON_GPU else 2 * (rows + 1) * pages,  # on a CPU it would take most of the memory
    }


@contextmanager
def batching(
    model: Any, task: Task, attention: str, rows: int, page: int, batch: int, primed: bool
) -> Iterator[Decode]:
    model.set_attn_implementation(attention)
    config = ContinuousBatchingConfig(
        **batching_options(len(task.instruction) + task.longest, attention, rows, page, batch),
        allow_block_sharing=bool(task.instruction),  # or a repeat would find the messages of the run before
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        yield partial(timed, partial(_write, manager, primed))


def _choices(task: Task) -> dict[str, list[Any]]:
    """Without FlashAttention, a pass attends over all its rows' keys under one mask, which favours small batches."""
    choices: dict[str, list[Any]]
    if flash := [
        f"flash_attention_{version}" for version, installed in _FLASH.items() if device.ON_GPU and installed()
    ]:
        choices = {"attention": flash, "rows": [512, 128], "page": [256], "batch": [8192, 2048]}
    elif device.ON_GPU:
        rows = [16, 4, 64] if task.instruction else [128, 32, 256]
        choices = {"attention": ["sdpa"], "rows": rows, "page": [64], "batch": [1024, 256]}
    else:
        rows = [1, 2, 4] if task.instruction else [32, 16, 64]
        choices = {"attention": ["sdpa", "paged|eager"], "rows": rows, "page": [32, 256], "batch": [1024, 256]}
    choices["rows"] = [min(count, len(task.messages)) for count in choices["rows"]]
    return choices | {"primed": [True, False] if task.instruction and len(task.messages) > 1 else [False]}


def generate_batch(recorder: Recorder, model: str, **more: Any) -> None:
    opened = partial(batching, models.seeded_model(MODELS[model], recorder.dtype))
    measure(recorder, Side("generate_batch", opened, _choices), model, **more)
