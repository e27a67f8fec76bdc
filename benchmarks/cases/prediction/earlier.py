"""The decoder of an earlier commit of this project, in a process that imports that commit's code."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cases import models
from benchmarks.cases.prediction.method import Decode, Outcome, Side, measure
from benchmarks.cases.prediction.tasks import Task
from benchmarks.cases.setups import MODELS
from benchmarks.harness.history import importing, unpack
from benchmarks.harness.recorder import Recorder

# Written against that commit's interface. It answers each line of its input with one of output.
_DRIVER = """
import json, sys, time, transformers
from pvminer_fast.inference.decoding import Decoder, Row
model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="auto")
for line in sys.stdin:
    size, instruction, messages, lengths = json.loads(line)
    rows = [Row(index, message, lengths[index]) for index, message in enumerate(messages)]
    start = time.perf_counter()
    list(Decoder(model, (), size).decode(instruction, rows))
    print(json.dumps([time.perf_counter() - start, [row.answer for row in rows]]), flush=True)
"""


@contextmanager
def _driving(driver: Any, task: Task, rows: int) -> Iterator[Decode]:
    def decode(task: Task) -> Outcome:
        print(json.dumps([rows, task.instruction, task.messages, task.lengths]), file=driver.stdin, flush=True)
        return Outcome(*json.loads(driver.stdout.readline()))

    yield decode


def _choices(task: Task) -> dict[str, list[Any]]:
    return {"rows": [min(rows, len(task.messages)) for rows in (64, 32, 16)]}


def earlier(recorder: Recorder, commit: str, model: str, **more: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, Path(folder))
        models.seeded_model(MODELS[model], recorder.dtype).save_pretrained(Path(folder, "model"))
        environment = importing(Path(folder))
        command, pipe = [sys.executable, "-c", _DRIVER], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder, env=environment) as driver:
            measure(recorder, Side(f"commit {commit}", partial(_driving, driver), _choices), model, **more)
