"""`python -m benchmarks.interfaces`: each feature's wall time through each interface, on a small and a large input."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from itertools import chain, cycle, pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import psutil
import typer
import yaml

from benchmarks.harness.command import run_command
from benchmarks.harness.runner import ROOT
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.outputs import write_rows
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.commands.tables import print_table
from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import remove


class Size(NamedTuple):
    messages: int
    scored: int  # of them, in the reference pass
    predicted: int


SIZES = {"small": Size(100, 2, 4), "large": Size(10_000, 16, 64)}
NEW_TOKENS = 32
LOG, OUTPUT = Path("log"), Path("output")

# Python's times leave out the imports, which a program pays once.
_PRELUDE = """
import logging, sys, peft, transformers.models.llama.modeling_llama, pvminer_fast.training.job
from pathlib import Path
from pvminer_fast.annotations import files
from pvminer_fast.annotations.examples import prompter_for
from pvminer_fast.config import load_config
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import predict
from pvminer_fast.pipeline.check import check
from pvminer_fast.planning import calibration, hardware, inputs, plan
from pvminer_fast.training import export, train
logging.basicConfig(level=logging.INFO)
config = load_config("config.yaml")
prompter, data, output, gpu = prompter_for(config), config.data.train, Path("output"), hardware.Cluster.named("h100")
"""
_FEATURES = {  # the command's arguments, and the same in Python
    "check": ("--config config.yaml", "check(config)"),
    "pairs": ("--data data.jsonl --codebook book.yaml --output output", "files.write_pairs(data, prompter, output)"),
    "evaluate": (
        "--gold data.jsonl --predictions replies.jsonl --codebook book.yaml",
        "files.evaluate(data, Path('replies.jsonl'), prompter.codebook)",
    ),
    "plan": (
        "--config config.yaml",
        "plan.make_plan(inputs.describe_job(None, 'config.yaml'), gpu, calibration.calibrate(gpu))",
    ),
    "predict": (
        f"--model trained --data few.jsonl --codebook book.yaml --output output --max-new-tokens {NEW_TOKENS}",
        "predict(LocalModel('trained', config.predict.greedy), Path('few.jsonl'), prompter, output)",
    ),
    "export": ("--model trained --output output", "export.export('trained', output)"),
}
_COMMAND = [sys.executable, "-m", "pvminer_fast"]
_DEEPSPEED = [sys.executable, "-m", "deepspeed.launcher.runner", str(ROOT / "pvminer_fast" / "train.py")]

Event = Callable[[], bool]


def numbered(messages: Sequence[Message], count: int) -> list[Message]:
    """The messages repeated as needed, each with its number, so that no two are the same."""
    repeated = zip(range(count), cycle(messages))
    return [replace(message, id=str(number), text=f"{message.text} ({number})") for number, message in repeated]


def _write_inputs(messages: Sequence[Message], codebook: Codebook, size: Size) -> None:
    own = numbered(messages, size.messages)
    write_rows(Path("data.jsonl"), (message.as_row() for message in own))
    write_rows(Path("few.jsonl"), (message.as_row() for message in own[: size.predicted]))
    write_rows(Path("replies.jsonl"), ({"id": one.id, "output": serialise(one.triples[1:])} for one in own))
    Path("book.yaml").write_text(codebook.model_dump_json(), encoding="utf-8")
    config = {
        "model": "trained",
        "output_dir": str(OUTPUT),
        "data": {"train": "data.jsonl", "codebook": "book.yaml"},
        "training": {"max_steps": size.scored, "examples_per_step": 1, "save_every": 1},
        "predict": {"max_new_tokens": NEW_TOKENS},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")


def _logged(text: str) -> Event:
    return lambda: text.encode() in LOG.read_bytes()


def _seconds_between(command: Sequence[str], events: Sequence[Event] = ()) -> list[float]:
    """From the start to each event in turn, after which the command is ended. Without events, to its own end."""
    remove(OUTPUT)
    with LOG.open("wb") as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
        times = [time.perf_counter()]
        for happened in events or [lambda: process.poll() == 0]:
            while process.poll() is None and not happened():
                time.sleep(0.01)
            if not happened():
                raise UserError(f"A timed command failed:\n{LOG.read_text(errors='replace')}")
            times.append(time.perf_counter())
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
    return [later - earlier for earlier, later in pairwise(times)]


def _in_python(calls: Sequence[str]) -> list[str]:
    marked = (f"{call}\nprint('<{number}>', flush=True)" for number, call in enumerate([_PRELUDE, *calls]))
    return [sys.executable, "-c", "\n".join(marked)]


def _time_training() -> Iterator[tuple[str, str, float]]:
    metrics = OUTPUT / "metrics.jsonl"
    phases = {
        "start-up": _logged("A step computes"),
        "reference pass": _logged("Training:"),
        "first step": lambda: metrics.exists() and metrics.stat().st_size > 0,
        "checkpoint": (OUTPUT / "checkpoints" / "step-00000001").exists,
    }
    launches = {
        "deepspeed": ([*_DEEPSPEED, "--config", "config.yaml"], []),
        "command": ([*_COMMAND, "train", "--config", "config.yaml"], []),
        "Python": (_in_python(["train(config)"]), [_logged("<0>")]),
    }
    for interface, (command, imported) in launches.items():
        seconds = _seconds_between(command, [*imported, *phases.values()])[len(imported) :]
        yield from ((f"train: {phase}", interface, taken) for phase, taken in zip(phases, seconds, strict=True))


def _time_features() -> Iterator[tuple[str, str, float]]:
    for name, (arguments, _) in _FEATURES.items():
        yield name, "command", _seconds_between([*_COMMAND, name, *arguments.split()])[0]
    calls = [f"output = Path('output/{name}')\n{call}" for name, (_, call) in _FEATURES.items()]
    seconds = _seconds_between(_in_python(calls), [_logged(f"<{number}>") for number in range(len(calls) + 1)])
    yield from ((name, "Python", taken) for name, taken in zip(["imports", *_FEATURES], seconds, strict=True))


def run(
    model: Annotated[Path, typer.Option(help="An adapter folder, which is trained further, run and exported.")],
    data: Annotated[Path, typer.Option(help="Annotated messages.")],
    codebook: Annotated[str, typer.Option(help="`pv-miner`, or a YAML file.")] = "pv-miner",
) -> None:
    """Time the commands, the phases of a training job and the Python functions. Use an otherwise idle machine."""
    book, adapter = Codebook.load(codebook), model.resolve()
    messages = read_messages(data, book)
    table: dict[str, dict[str, str]] = {}
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path("trained").symlink_to(adapter)
            _write_inputs(messages, book, size)
            for feature, interface, seconds in chain(_time_training(), _time_features()):
                table.setdefault(feature, {})[f"{interface}, {name}"] = f"{seconds:.2f}"
                print(f"{feature} through {interface}, {name}: {seconds:.2f} s", file=sys.stderr)
    columns = sorted({column for row in table.values() for column in row}, key=str.lower, reverse=True)
    print_table(["Seconds", *columns], ([name, *(row.get(at, "") for at in columns)] for name, row in table.items()))


if __name__ == "__main__":
    run_command(run, "python -m benchmarks.interfaces")
