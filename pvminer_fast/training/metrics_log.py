"""Figures by step, as JSON Lines and for TensorBoard."""

import json
import math
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from pvminer_fast.files.storage import atomic, make_folder, restrict, sync


def _step(line: bytes) -> float:
    """A line that a crash has damaged counts as later than any step."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf


class MetricsLog:
    """`name.jsonl` in `folder`. Lines after step `done` are dropped, as those steps are about to run again."""

    def __init__(self, folder: Path, name: str, done: int) -> None:
        self._path = folder / f"{name}.jsonl"
        lines = self._path.read_bytes().splitlines(keepends=True) if done and self._path.exists() else []
        kept = list(takewhile(lambda line: _step(line) <= done, lines))
        with atomic(self._path) as partial:
            partial.write_bytes(b"".join(kept))
        make_folder(events := folder / "tensorboard" / name)
        self._board = SummaryWriter(str(events), purge_step=done + 1 if kept else 0, max_queue=1000)
        for path in events.iterdir():
            restrict(path)

    def write(self, figures: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(figures) + "\n")
        for name, value in figures.items():
            if name != "step":
                self._board.add_scalar(name, value, figures["step"])

    def flush(self) -> None:
        """Before a checkpoint, whose steps will not be run and logged again."""
        self._board.flush()
        sync(self._path)

    def close(self) -> None:
        self._board.close()
