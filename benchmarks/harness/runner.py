"""Running cases in order within a time limit, each in its own process, and continuing an earlier call."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import psutil

from pvminer_fast.errors import UserError
from pvminer_fast.planning.results import Result, Status, append_result, read_results

ROOT = Path(__file__).parents[2]
RESULTS, LOG = "results.jsonl", "benchmarks.log"
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
_QUIET = {"TQDM_DISABLE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
# The allocator that our trainer asks for, given to every side, and a place for the code that Unsloth generates.
_SETTINGS = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "UNSLOTH_COMPILE_LOCATION": str(ROOT / "build/unsloth"),
}


@dataclass(frozen=True)
class Case:
    name: str
    target: str  # .module:function, called with a Recorder and `arguments`
    seconds: float  # the expected time; the case is stopped after twice this and a minute
    arguments: dict[str, Any] = field(default_factory=dict)
    distributed: bool = False  # under a launcher, whether every rank takes part or only the first
    packages: tuple[str, ...] = ()  # optional peers that it needs
    lacking: str = ""  # something else that it needs, and this machine does not have
    python: str = sys.executable  # that of another environment, for a peer whose libraries clash with ours


@dataclass(frozen=True)
class Options:
    output: Path
    precision: str
    commit: str
    limit: float
    ahead: int  # how many waiting cases may import their libraries meanwhile


class _Ranks:
    """Under a launcher every rank has a runner, and all of them follow the first one's decisions."""

    def __init__(self) -> None:
        self.first = int(os.environ.get("RANK", 0)) == 0
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        if self.count > 1:
            import torch.distributed

            torch.distributed.init_process_group("gloo")

    def agree(self, value: Any) -> Any:
        box = [value]
        if self.count > 1:
            import torch.distributed

            torch.distributed.broadcast_object_list(box)
        return box[0]


def _finished(output: Path, ranks: int) -> set[str]:
    """The cases that earlier calls completed. Creates the two output files, and refuses another program's."""
    if output.is_file() or ((output / LOG).exists() and not (output / RESULTS).exists()):
        raise UserError(f"{output} is in use by something else. Give --output a new folder or one of the suite's.")
    output.mkdir(parents=True, exist_ok=True)
    (output / RESULTS).touch()
    rows = read_results(output / RESULTS)
    return {row.case for row in rows if row.kind == "case" and row.status == "ok" and row.ranks == ranks}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _start(case: Case, log: IO[str]) -> subprocess.Popen[bytes]:
    kept = {key: value for key, value in os.environ.items() if case.distributed or key not in _LAUNCHER_VARIABLES}
    command = [case.python, "-m", "benchmarks.harness.worker", case.target]
    environment = kept | _OFFLINE | _QUIET | _SETTINGS
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, cwd=ROOT)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    if worker.poll() is None:
        for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    worker.wait()


def _finish(worker: subprocess.Popen[bytes], orders: dict[str, Any], timeout: float) -> Status:
    try:
        worker.communicate(json.dumps(orders).encode(), timeout)
        return "failed" if worker.returncode else "ok"
    except subprocess.TimeoutExpired:
        return "timeout"
    finally:
        _stop(worker)


def run_cases(cases: Sequence[Case], options: Options) -> dict[str, str]:
    """Run the unfinished cases that fit in the time limit. Return how each case stands; nothing on other ranks."""
    deadline = time.monotonic() + options.limit
    ranks = _Ranks()
    output = options.output.resolve()
    finished, run = ranks.agree(
        (_finished(output, ranks.count), datetime.now(UTC).isoformat(timespec="seconds")) if ranks.first else None
    )
    outcomes = {case.name: "done earlier" if case.name in finished else "left for the next call" for case in cases}
    queue = [case for case in cases if case.name not in finished]
    workers: dict[str, subprocess.Popen[bytes]] = {}
    output.mkdir(parents=True, exist_ok=True)  # another node may not share the first one's disk
    with (output / LOG).open("a", encoding="utf-8") as log:
        try:
            for index, case in enumerate(queue):
                left, port = ranks.agree((deadline - time.monotonic(), free_port()))
                if case.seconds > left or not (case.distributed or ranks.first):
                    continue
                for coming in [c for c in queue[index:] if c.seconds <= left][: 1 + options.ahead]:
                    if coming.name not in workers and (coming.distributed or ranks.first):
                        workers[coming.name] = _start(coming, log)
                print(f"=== {case.name}", file=log, flush=True)
                identity = {"case": case.name, "run": run, "commit": options.commit}
                orders = {
                    "results": str(output / RESULTS),
                    "recorder": identity | {"precision": options.precision},
                    "arguments": case.arguments,
                    "environment": {"MASTER_PORT": str(port)},
                }
                start = time.monotonic()
                status = _finish(workers[case.name], orders, timeout=min(2 * case.seconds + 60, left))
                seconds = time.monotonic() - start
                outcomes[case.name] = status
                if ranks.first:
                    device = next((row.device for row in reversed(read_results(output / RESULTS))), "unknown")
                    row = Result(
                        kind="case", device=device, ranks=ranks.count, status=status, seconds=[seconds], **identity
                    )
                    append_result(output / RESULTS, row)
                    print(f"{case.name}: {status} in {seconds:.0f} s", flush=True)
        finally:
            for worker in workers.values():
                _stop(worker)
    ranks.agree(None)
    return outcomes if ranks.first else {}
