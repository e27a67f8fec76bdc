"""Finding the reference files that an earlier release scored without the adapter, and the jobs trained on them.

Under `zero_hpz_partition_size` it read the starting adapter as zeros. Its files do not say how they were made, and a
cache can be shared, so each is judged by its values: are they the model's with the adapter, or without it?
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from pvminer_fast.errors import UserError
from pvminer_fast.training import ranks
from pvminer_fast.training.job_record import read_record, reference_state, write_record
from pvminer_fast.training.reference import ReferenceCache, example_key
from pvminer_fast.training.trainer import Trainer

log = logging.getLogger(__name__)
_SAMPLED = 2  # examples of a file, all of whose values came from one pass


def audit_reference(trainer: Trainer, cache: ReferenceCache, folder: Path) -> None:
    """Have the cache pass over its wrong files, and refuse the job in `folder` if it has trained on them.

    The trainer must hold the starting adapter.
    """
    examples = {example_key(example): example for example in (*trainer.examples, *trainer.validation)}
    files = ranks.on_first(lambda: cache.unmarked(list(examples)))
    samples = {path: dict(sorted(found.items())[:_SAMPLED]) for path, found in files.items()}
    if samples:
        asked = [examples[key] for sample in samples.values() for key in sample]
        adapter, right = trainer.engine.whole("adapter"), trainer.logprobs(asked)
        trainer.engine.assign("adapter", torch.zeros_like(adapter))
        bare = trainer.logprobs(asked)
        trainer.engine.assign("adapter", adapter)
        # Rounding leaves a sound file about as far from both, even where the adapter changes nothing.
        cache.distrusted = {path for path, own in samples.items() if 2 * _distance(own, bare) < _distance(own, right)}
    if cache.distrusted:
        log.warning(
            "%d file(s) in %s were scored without the adapter, and are not used.", len(cache.distrusted), cache.folder
        )
    trained = set(map(example_key, trainer.examples))
    wrong = [path in cache.distrusted for path, found in files.items() if trained & found.keys()]
    ranks.on_first(lambda: _judge_job(folder, wrong))


def _distance(stored: Mapping[str, np.ndarray], scored: Mapping[str, np.ndarray]) -> float:
    return sum(float(np.abs(values - scored[key]).sum()) for key, values in stored.items())


def _judge_job(folder: Path, wrong_files: list[bool]) -> None:
    """Where the files are gone, the job's own settings decide."""
    record = read_record(folder)
    state = reference_state(record)
    if state in ("suspect", "unchecked"):
        state = "wrong" if any(wrong_files or [state == "suspect"]) else "sound"
        write_record(folder, record | {"reference": state})
    if state == "wrong":
        raise UserError(
            f"{folder} was trained against the base model, not against the adapter that it started from: an earlier "
            "release scored the reference without the adapter under `zero_hpz_partition_size`. Its weights, "
            "checkpoints and figures are untouched. Move the folder elsewhere and run the same command to train anew."
        )
