"""Figures by step, as JSON Lines and for TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from pvminer_fast.storage import atomic


class MetricsLog:
    """`name.jsonl` in `folder`. Lines after step `done` are dropped, as those steps are about to run again."""

    def __init__(self, folder: Path, name: str, done: int) -> None:
        self._path = folder / f"{name}.jsonl"
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and done and json.loads(line)["step"] <= done]
        with atomic(self._path) as partial:
            partial.write_text("".join(kept))
        self._board = SummaryWriter(str(folder / "tensorboard" / name), purge_step=done + 1, max_queue=1000)

    def write(self, figures: Mapping[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(figures) + "\n")
        for name, value in figures.items():
            if name != "step":
                self._board.add_scalar(name, value, figures["step"])

    def close(self) -> None:
        self._board.close()
