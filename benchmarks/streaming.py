"""`python -m benchmarks.streaming`: what `predict` itself costs for many messages, with a stand-in for the model."""

import csv
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import pyarrow
import pyarrow.parquet
import typer

from benchmarks.harness.command import run_command
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.commands.tables import print_table
from pvminer_fast.config.pipeline import AGREEMENT, VoteRule
from pvminer_fast.files.digests import file_digest
from pvminer_fast.inference.predict import predict_file

TEMPLATE = "Read the message and label each part of it. " * 300 + "\n{{ text }}"  # 13,200 characters
_COLUMNS = ["Messages", "File", "Job", "Asked", "First result, s", "Total, s", "CPU, s", "Peak, MiB"]


class StandIn:
    """Finds no triple, at once. It reports when its first reply is stored, and then how far it has come."""

    rule: VoteRule = AGREEMENT

    def __init__(self, line: Connection, killed_at: int | None) -> None:
        self._line, self._killed_at, self._start = line, killed_at, time.perf_counter()
        self._asked, self._first = 0, 0.0

    def identity(self) -> str:
        return "stand-in"

    def replies(self, messages: Iterable[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        reply = Reply(serialise(()), False)
        for index, _ in enumerate(messages):
            yield index, reply
            self._asked, self._first = index + 1, self._first or time.perf_counter() - self._start
            if self._asked == self._killed_at:
                self.report()
                self._line.recv()  # until it is killed

    def report(self) -> None:
        seconds = (self._first, time.perf_counter() - self._start, time.process_time())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        self._line.send([f"{self._asked:,}", *(f"{one:.1f}" for one in seconds), str(peak)])


def _job(line: Connection, data: Path, output: Path, killed_at: int | None) -> None:
    model = StandIn(line, killed_at)
    predict_file(model, data, Prompter(Codebook.load("pv-miner"), TEMPLATE), output)
    model.report()


def _measure(data: Path, output: Path, killed_at: int | None = None) -> list[str]:
    context = multiprocessing.get_context("forkserver")  # whose children do not start from this process's peak
    ours, theirs = context.Pipe()
    process = context.Process(target=_job, args=(theirs, data, output, killed_at))
    process.start()
    theirs.close()
    figures = ours.recv()
    process.kill()
    process.join()
    return figures


def _write(path: Path, count: int) -> None:
    """The sample's messages over and over, each made distinct by its number."""
    sample = read_messages("sample", None)
    rows: Iterator[dict[str, Any]] = (
        {"id": f"m{at}", "text": f"{sample[at % len(sample)].text} {at}", "TO_PAT_YN": "N"} for at in range(count)
    )
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["id", "text", "TO_PAT_YN"])
            csv.writer(file).writerows(row.values() for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measurements(counts: Iterable[int]) -> Iterator[list[str]]:
    """The CSV job is killed halfway and continued, and must end with the same file as the others."""
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            outputs = []
            for kind in ("jsonl", "parquet", "csv"):
                _write(data := Path(folder, f"messages.{kind}"), count)
                outputs.append(output := Path(folder, f"from-{kind}.jsonl"))
                jobs = {"killed halfway": count // 2, "continued": None} if kind == "csv" else {"whole": None}
                yield from ([f"{count:,}", kind, job, *_measure(data, output, at)] for job, at in jobs.items())
                data.unlink()
            assert len(set(map(file_digest, outputs))) == 1


def run(messages: Annotated[list[int], typer.Option(help="May be repeated.")] = [10_000, 1_000_000]) -> None:  # noqa: B006
    """Predict from JSON Lines, Parquet and CSV, each in a new process. A million messages need 2 GB of disk."""
    print_table(_COLUMNS, list(measurements(messages)))


if __name__ == "__main__":
    run_command(run, "python -m benchmarks.streaming")
