"""llama.cpp's server on the CPU, reached on 127.0.0.1 through its own `/completion` route."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import models
from benchmarks.cases.prediction.gguf_file import write_gguf
from benchmarks.cases.prediction.method import Decode, Outcome, Side, measure, timed
from benchmarks.cases.prediction.tasks import Task
from benchmarks.cases.setups import MODELS
from benchmarks.harness.recorder import Recorder
from benchmarks.harness.runner import free_port

_GREEDY = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "ignore_eos": True}
_INSTRUCTIONS = ("AMX_INT8", "AVX512_BF16", "AVX512", "AVX2", "AVX", "SSE3", "SVE", "NEON")
_IDS_ONLY = {"return_tokens": True, "response_fields": ["tokens", "timings"]}


class _Client:
    def __init__(self, port: int, slots: int) -> None:
        self.port, self.slots = port, slots
        self.read = 0  # prompt tokens that the server did not find in its cache

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if body is None else "POST", route, None if body is None else json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read().decode())
            return json.load(response)

    def _complete(self, prompt: list[int], length: int, **more: Any) -> Any:
        return self.ask("/completion", {"prompt": prompt, "n_predict": length, **_GREEDY, **_IDS_ONLY, **more})

    def _write(self, task: Task) -> list[list[int]]:
        if task.instruction and self.slots > 1:
            # Slots cannot share cells between requests, even in a unified cache. One reads the instruction, and the
            # others get copies.
            self._complete(task.instruction, 1, id_slot=0)
            for slot in range(self.slots):
                self.ask(f"/slots/{slot}?action={'restore' if slot else 'save'}", {"filename": "instruction"})
        with ThreadPoolExecutor(2 * self.slots) as pool:  # so that a request is waiting whenever a slot ends
            prompts = (task.instruction + message for message in task.messages)
            results = list(pool.map(self._complete, prompts, task.lengths))
        self.read = sum(result["timings"]["prompt_n"] for result in results)
        return [result["tokens"] for result in results]

    def decode(self, task: Task) -> Outcome:
        for slot in range(self.slots):  # an earlier run's cells would slow a unified cache down
            self.ask(f"/slots/{slot}?action=erase", {"id_slot": slot})
        outcome = timed(self._write, task)
        outcome.values["prompt_tokens_read"] = self.read
        return outcome


@contextmanager
def serving(
    program: str, model: Path, task: Task, attention: str, rows: int, unified: bool, batch: int
) -> Iterator[Decode]:
    """`attention` is the kernel and the cache's type. They are one setting, as each kernel is fast with other types."""
    port, (kernel, cache) = free_port(), attention.split()
    options = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": torch.get_num_threads(),
        "--threads-http": 2 * rows + 2,
        "--parallel": rows,
        "--ctx-size": rows * (len(task.instruction) + task.longest + 8),
        "--flash-attn": "on" if kernel == "flash" else "off",
        "--cache-type-k": cache,
        "--cache-type-v": cache,
        "--ubatch-size": batch,
        "--cache-ram": 0,  # or idle slots would be cleared, and their instruction stored apart for each
        "--slot-save-path": model.parent,  # without which slots cannot be erased
        "--device": "none",
        "--fit": "off",
        "--verbosity": 1,
    }
    flags = ["--kv-unified" if unified else "--no-kv-unified", "--offline", "--no-webui"]
    command = [program, *(str(part) for option in options.items() for part in option), *flags]
    client = _Client(port, rows)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    client.ask("/health")
                    break
                time.sleep(0.02)
            yield client.decode
        finally:
            server.kill()


def _build(program: str, model: Path) -> str:
    """Its version, and the widest vector instructions that it was compiled for, on which its speed depends."""
    command = [program, "--model", str(model), "--host", "127.0.0.1", "--port", str(free_port()), "--verbosity", "4"]
    with subprocess.Popen(
        [*command, "--offline"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        features = next((line for line in server.stdout or () if "system_info" in line), "")
        server.kill()
    widest = next((name for name in _INSTRUCTIONS if f" {name} = 1" in features), "unknown instructions")
    printed = subprocess.check_output([program, "--version"], stderr=subprocess.STDOUT, text=True)
    return f"{''.join(re.findall('version: (.*)', printed))}, {widest}"


def _choices(precision: str, task: Task) -> dict[str, list[Any]]:
    caches = ("f16", "bf16") if precision == "bf16" else ("f32",)
    return {
        "attention": [f"{kernel} {cache}" for kernel in ("flash", "plain") for cache in caches],
        "rows": [min(rows, len(task.messages)) for rows in ((8, 1, 32) if task.instruction else (64, 16))],
        "unified": [False, True] if len(task.messages) > 1 else [False],
        "batch": [512, 128],
    }


def llama_server(recorder: Recorder, programs: Sequence[str], model: str, **more: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_gguf(models.seeded_model(MODELS[model], recorder.dtype), path)
        for program in programs:
            name, opened = f"llama.cpp {_build(program, path)}", partial(serving, program, path)
            measure(recorder, Side(name, opened, partial(_choices, recorder.precision)), model, **more)
