"""What computing the instruction once a step gains on a CPU: over two ranks, and over micro-batches.

Each side has processes of its own, and the sides take their steps in turn, so that a machine's slow spells hit all.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases.setups import WORKLOADS
from benchmarks.harness.history import importing, unpack
from benchmarks.harness.recorder import Recorder
from benchmarks.harness.runner import ROOT, free_port

# It suits the earlier commit too, given where that keeps its cases. It takes a step for each line of its input.
_DRIVER = """
import importlib, json, os, sys
package, cores, precision, model, layers, workload, training, steps, data_steps = json.loads(sys.argv[1])
os.sched_setaffinity(0, cores)
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
cases, setups = (importlib.import_module(f"{package}.{name}") for name in ("our_steps", "setups"))
settings = setups.model_shape(model, layers), workload, cases.Variant({"training": training}), steps, data_steps
with cases.ranks.process_group(), cases.open_trainer(precision, *settings) as trainer:
    cases.skip_reference(trainer)
    for step, _ in zip(trainer.steps(), sys.stdin):
        print(json.dumps(trainer.step(step)), file=replies)
"""


class Side(NamedTuple):
    training: dict[str, Any]
    folder: Path = ROOT
    package: str = "benchmarks.cases"


def _start(side: Side, ranks: int, *settings: Any, steps: int) -> list[subprocess.Popen[str]]:
    """Several ranks have a core each, and new messages at each step. One rank has two cores, and repeats its step."""
    cores, port, started = sorted(os.sched_getaffinity(0))[:2], free_port(), []
    for rank in range(ranks):
        own = cores if ranks == 1 else [cores[rank % len(cores)]]
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "OMP_NUM_THREADS": len(own)}
        variables |= {"MASTER_PORT": port}
        environment = importing(side.folder) | {name: str(value) for name, value in variables.items()}
        environment |= {"MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
        orders = json.dumps([side.package, own, *settings, side.training, steps, 1 if ranks == 1 else steps])
        command, pipe = [sys.executable, "-c", _DRIVER, orders], subprocess.PIPE
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=side.folder, env=environment))
    return started


def _step(processes: list[Any]) -> dict[str, float]:
    for process in processes:
        print(file=process.stdin, flush=True)
    return max((json.loads(process.stdout.readline()) for process in processes), key=lambda line: line["step_seconds"])


def _compare(
    recorder: Recorder, sides: Mapping[str, Side], ranks: int, model: str, layers: int, workload: str, repeats: int
) -> None:
    """The first side is the one that the others are measured against. Each side's first step is not timed."""
    with ExitStack() as stack:
        settings = recorder.precision, model, layers, workload
        running = [
            list(map(stack.enter_context, _start(side, ranks, *settings, steps=1 + repeats))) for side in sides.values()
        ]
        rounds = [list(map(_step, running)) for _ in range(1 + repeats)][1:]
    for at, name in enumerate(sides):
        row = recorder.row("sharing", side=name, model=model, layers=layers, workload=workload, of=ranks)
        row.seconds = [lines[at]["step_seconds"] for lines in rounds]
        row.values = {
            "messages": WORKLOADS[workload].examples * ranks,
            "speeds": [lines[0]["step_seconds"] / lines[at]["step_seconds"] for lines in rounds],
            "error": max(abs(lines[at][key] / lines[0][key] - 1) for lines in rounds for key in ("loss", "grad_norm")),
            **{key: sum(lines[at][key] for lines in rounds) / repeats for key in ("tokens/computed", "micro_batches")},
        }
        recorder.write(row)


def sharing(recorder: Recorder, commit: str, model: str, layers: Sequence[int], budget: int, repeats: int) -> None:
    """`layers` has each comparison's depth. `budget` is the `tokens_per_micro_batch` that cuts a step."""
    with tempfile.TemporaryDirectory() as folder:
        unpack(commit, Path(folder))
        sides = {
            f"commit {commit}": Side({}, Path(folder), "benchmarks"),
            "not shared": Side({"share_instruction": False}),
            "shared": Side({}),
        }
        _compare(recorder, sides, 2, model, layers[0], "pv-miner-3", repeats)
    sides = {"whole": Side({}), "cut": Side({"tokens_per_micro_batch": budget})}
    _compare(recorder, sides, 1, model, layers[1], "pv-miner", repeats)
