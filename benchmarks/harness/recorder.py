"""Writing a case's rows as they come."""

import importlib.metadata
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import device
from pvminer_fast.planning.results import Result, append_result

_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "deepspeed",
    "liger_kernel",
    "trl",
    "unsloth",
    "cut_cross_entropy",
)


class Recorder:
    def __init__(self, path: Path, case: str, run: str, commit: str, precision: str) -> None:
        self.path = path
        self.precision = precision
        self.dtype = device.DTYPES[precision]
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.failures = 0
        self._template = Result(
            kind="", case=case, run=run, commit=commit, device=device.device_name(), ranks=self.ranks
        )

    def row(self, kind: str, **settings: Any) -> Result:
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES if name in sys.modules}
        fields = {
            "kind": kind,
            "settings": {"precision": self.precision, **settings},
            "versions": {"python": platform.python_version(), **versions},
        }
        return self._template.model_copy(update=fields, deep=True)

    def write(self, row: Result) -> None:
        if self.rank == 0:
            append_result(self.path, row)

    @contextmanager
    def measuring(self, kind: str, **settings: Any) -> Iterator[Result]:
        """Yield a row to fill. Running out of memory is a result, and one rank goes on after any other error too."""
        row = self.row(kind, **settings)
        device.release()
        start = time.perf_counter()
        try:
            yield row
        except Exception as error:
            traceback.print_exc()
            row.status = "out_of_memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
            row.values["error"] = type(error).__name__
            self.failures += row.status == "failed"
            if self.ranks > 1:  # the other ranks are waiting in a collective
                raise
        finally:
            self.write(row)
            print(f"{kind} {settings}: {row.status} after {time.perf_counter() - start:.1f} s", flush=True)
