"""Whether a job gets worker processes, and the device of each."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from pvminer_fast.annotations.messages import Message
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.models.source import ModelSource

WORTH_SHARING = 2048  # answers; one GPU should write fewer in about the time that a worker takes to start


class Placement:
    """With `apart`, this process never uses a GPU itself, as it could not give up its CUDA context afterwards."""

    def __init__(self, workers: int | str, settings: PredictConfig, *, apart: bool = False) -> None:
        if workers != "auto" and not (str(workers).isdecimal() and int(workers)):
            raise UserError("--workers must be `auto` or a whole number from 1.")
        self._wanted, self.settings = None if workers == "auto" else int(workers), settings
        self._apart = apart
        self._fits: dict[Path, bool] = {}  # asked before a base is loaded, as the answer depends on the free memory

    def choose(
        self, source: ModelSource, messages: Iterator[Message]
    ) -> tuple[list[dict[str, str]], Iterator[Message]]:
        """Each worker's environment variables, or none if this process should predict; and the messages, whole."""
        import torch

        gpus = torch.cuda.device_count()
        alone: list[dict[str, str]] = [{}] if self._apart and gpus else []
        if self._wanted == 1:
            return alone, messages
        if self._wanted and not gpus:
            return [{"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // self._wanted))}] * self._wanted, messages
        if self._wanted and self._wanted > gpus:
            raise UserError(f"--workers {self._wanted} needs as many GPUs, and {gpus} can be seen. Give fewer.")
        if self._wanted and not self._fits_one_gpu(source):
            raise UserError(
                f"--workers {self._wanted} needs a model that fits one GPU. Leave it out to spread this one."
            )
        if not self._wanted:
            if gpus < 2 or not self._fits_one_gpu(source):
                return alone, messages
            enough = max(gpus, WORTH_SHARING // (self.settings.samples or 1))
            first = list(islice(messages, enough))
            messages = chain(first, messages)
            if len(first) < enough:
                return alone, messages
        # A worker that sees one GPU cannot leave a context on another.
        names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))).split(",")
        threads = str(max(1, torch.get_num_threads() // (count := self._wanted or gpus)))
        return [{"CUDA_VISIBLE_DEVICES": name.strip(), "OMP_NUM_THREADS": threads} for name in names[:count]], messages

    def _fits_one_gpu(self, source: ModelSource) -> bool:
        from pvminer_fast.models.merging import fits_one_gpu

        if source.base not in self._fits:
            self._fits[source.base] = fits_one_gpu(source, self.settings.precision)
        return self._fits[source.base]
