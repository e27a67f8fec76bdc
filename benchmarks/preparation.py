"""`python -m benchmarks.preparation`: time and memory from a file to tokenised examples, and to a step's batch."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from benchmarks.harness.command import run_command
from benchmarks.interfaces import numbered
from pvminer_fast.annotations import files
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.examples import prompter_for
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.outputs import write_rows
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import step_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.commands.tables import print_table
from pvminer_fast.config import Config
from pvminer_fast.costs.saving import ample_arranger

SIZES = [(1100, 3300), (11_000, 3300), (1100, 30_000), (100_000, 3300)]  # messages, and the instruction's tokens
_TEN_TOKENS = "Read the message and label each part of it. "
_STEPS = 50


def _in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _write_inputs(source: Path, count: int, config: Config, pairs: Path) -> None:
    messages = numbered(read_messages(source, Codebook.load(config.data.codebook)), count)
    [train] = config.data.files("train")
    write_rows(train, (message.as_row() for message in messages))
    files.write_pairs(train, prompter_for(config), pairs)


def _measure(path: Path, config: Config) -> list[str]:
    tokenizer = ChatTokenizer.load(config.model)
    start = time.perf_counter()
    examples = load_examples(path, config, tokenizer)
    seconds, builds = time.perf_counter() - start, []
    arranger = ample_arranger(config, tokenizer.source)
    for step in islice(step_examples(examples, config), _STEPS):
        start = time.perf_counter()
        for group, part in arranger(step).of_rank(0):
            build_micro_batch(group, config.objective, part=part)
        builds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{len(examples[0].instruction):,}", f"{seconds:.1f}", f"{peak:.2f}", f"{1000 * median(builds):.1f}"]


def _rows(model: str, data: Path, codebook: str) -> Iterator[list[str]]:
    for count, tokens in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, f"{name}.jsonl") for name in ("messages", "pairs")}
            (template := Path(folder, "prompt.jinja")).write_text(_TEN_TOKENS * (tokens // 10) + "\n{{ text }}")
            settings = {
                "train": paths["messages"],
                "codebook": codebook,
                "template": str(template),
                "max_tokens": 10**6,
            }
            config = Config.model_validate({"model": model, "output_dir": folder, "data": settings})
            _in_new_process(_write_inputs, data, count, config, paths["pairs"])
            yield from ([f"{count:,}", name, *_in_new_process(_measure, path, config)] for name, path in paths.items())


def run(
    model: Annotated[str, typer.Option(help="Only its tokenizer is used.")],
    data: Annotated[Path, typer.Option(help="Annotated messages, which are repeated. Give a few thousand.")],
    codebook: Annotated[str, typer.Option(help="`pv-miner`, or a YAML file.")] = "pv-miner",
) -> None:
    """Prepare annotated messages, and the pairs file made from them, each in a new process. Needs 5 GB of disk."""
    print_table(["Messages", "File", "Instruction", "Seconds", "Peak, GiB", "Batch, ms"], _rows(model, data, codebook))


if __name__ == "__main__":
    run_command(run, "python -m benchmarks.preparation")
