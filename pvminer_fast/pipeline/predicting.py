"""Prediction in `run` and `compare`: one loaded base serves every adapter until training needs its memory."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.config import Config, PredictConfig
from pvminer_fast.files.stopwatch import Stopwatch
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import predict_file
from pvminer_fast.training.stopping import stopping_at_once

FIRST_REPLY, DECODING = "to the first reply", "decoding"  # parts of a stage's seconds


class _TimedModel(LocalModel):
    watch: Stopwatch

    def replies(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        replies: Any = super().replies(*arguments, **keywords)
        with closing(replies):
            with self.watch.part(FIRST_REPLY):
                first = list(islice(replies, 1))
            with self.watch.part(DECODING):
                yield from first
                yield from replies


class SharedModel:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._local: _TimedModel | None = None

    def predict(
        self, model: Path, base: str | None, data: Path, output: Path, watch: Stopwatch, decoding: PredictConfig
    ) -> None:
        settings = self._config.data
        with stopping_at_once("in prediction"):  # each reply is written as it comes
            if self._local is None:
                options: dict[str, Any] = {"skip_too_long": settings.too_long == "drop", "other_prompt": True}
                options["apart"] = bool(self._config.launcher)  # a GPU may admit only one process
                self._local = _TimedModel(str(model), decoding, base=base, **options)
            else:
                self._local.switch(str(model), base, decoding)
            self._local.watch = watch
            prompter = self._local.prompt.prompter(
                Codebook.load(settings.codebook), settings.template, settings.system, settings.window or 0
            )
            predict_file(self._local, data, prompter, output, overwrite=True)

    def close(self) -> None:
        local, self._local = self._local, None
        if local is not None:
            local.close()
