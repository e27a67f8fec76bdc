"""How any side is measured: a search for its best settings, a check of its greedy tokens, and the timed runs."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from benchmarks.cases.prediction.tasks import Task, make_task
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.planning.results import Result

Settings = dict[str, Any]
Runs = Sequence[tuple[str, int]]  # a workload and its number of messages
_CHECKED_MESSAGES, _CHECKED_TOKENS = 8, 4
_MOST_REPEATS = 5
_SHORTENINGS = (16, 4, 1)
_first_tokens = count()


@dataclass(frozen=True)
class Outcome:
    seconds: float
    replies: list[list[int]]
    values: dict[str, Any] = field(default_factory=dict)


Decode = Callable[[Task], Outcome]


class Limits(NamedTuple):
    """In seconds."""

    trial: float  # a setting's trials grow until one takes this long beyond the instruction
    repeats: float  # a run is repeated while one more fits in this
    run: float  # a peer that would take longer is timed on the first messages only


class Side(NamedTuple):
    name: str
    # Given a task to size itself for, and settings. Loading and allocating happen here, and are not timed.
    open: Callable[..., AbstractContextManager[Decode]]
    # The values to try for each setting, the likeliest first. `rows` is how many replies are under way at once.
    choices: Callable[[Task], Mapping[str, Sequence[Any]]] = lambda task: {}


def timed(write: Callable[[Task], list[list[int]]], task: Task) -> Outcome:
    start = device.clock()
    replies = write(task)
    return Outcome(device.clock() - start, replies)


def _run(decode: Decode, task: Task) -> Outcome:
    outcome = decode(task.starting_with(2 + next(_first_tokens) % 500) if task.scripted else task)
    if [len(reply) for reply in outcome.replies] != task.lengths:
        raise RuntimeError("The replies do not have the lengths that were asked for.")
    return outcome


def _trials(task: Task, rows: int) -> Iterator[Task]:
    """Ever larger parts of the task, each with enough messages to fill the batch."""
    messages = max(4, rows)
    yield from map(task.first(messages).shortened, _SHORTENINGS)
    while messages < len(task.messages):
        yield task.first(messages := 4 * messages)


def _estimate(side: Side, task: Task, long_enough: float, settings: Settings) -> float:
    """The whole task's seconds, from a run that does little but read the instruction, and a trial."""
    with side.open(task, **settings) as decode:
        least = task.first(1).shortened(task.longest)
        _run(decode, replace(least, instruction=task.instruction[:32]))  # warms up
        if len(task.messages) == 1:
            return _run(decode, task).seconds
        fixed = _run(decode, least).seconds
        for trial in _trials(task, settings["rows"]):
            if (seconds := _run(decode, trial).seconds) - fixed > long_enough:
                break
    return seconds + max(0, seconds - fixed) * (task.tokens - trial.tokens) / (trial.tokens - least.tokens)


def search(estimate: Callable[[Settings], float], choices: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """Change one setting at a time, and keep each change that is faster. Returns what was tried, the best first."""
    best = {name: values[0] for name, values in choices.items()}
    changes = [{name: value} for name, values in choices.items() for value in list(dict.fromkeys(values))[1:]]
    tried: list[Settings] = []
    for change in [{}, *changes]:
        try:
            tried.append({"settings": best | change, "seconds": estimate(best | change)})
        except Exception as error:  # such as a setting that this machine lacks the memory for
            traceback.print_exc()
            tried.append({"settings": best | change, "seconds": None, "error": type(error).__name__})
        print(tried[-1], flush=True)
        device.release()
        tried.sort(key=lambda trial: trial["seconds"] or float("inf"))
        best = tried[0]["settings"]
    return tried


def _measure(row: Result, side: Side, task: Task, limits: Limits) -> Task:
    """Fill the row, and return the part of the task that was timed."""
    best: Settings = {}
    if choices := side.choices(task):
        tried = search(partial(_estimate, side, task, limits.trial), choices)
        best, expected = tried[0]["settings"], tried[0]["seconds"] or limits.run
        row.values = {"best": best, "tried": tried}
        task = task.first(max(2 * best["rows"], int(len(task.messages) * limits.run / expected)))
    with side.open(task, **best) as decode:
        few = task.first(_CHECKED_MESSAGES)
        check = replace(few, answers=[answer[:_CHECKED_TOKENS] for answer in few.answers], scripted=False)
        row.values["greedy"] = _run(decode, check).replies
        while not row.seconds or (row.repeats < _MOST_REPEATS and sum(row.seconds) + row.median < limits.repeats):
            outcome = _run(decode, task)
            row.seconds.append(outcome.seconds)
    row.values |= outcome.values
    return task


def measure(recorder: Recorder, side: Side, model: str, runs: Runs, limits: Sequence[float]) -> None:
    shape = MODELS[model]
    for workload, messages in runs:
        with recorder.measuring("prediction", side=side.name, model=model, workload=workload, messages=messages) as row:
            task = _measure(row, side, make_task(WORKLOADS[workload], shape.vocabulary, messages), Limits(*limits))
            row.values |= {
                "messages": len(task.messages),
                "written": sum(task.lengths),
                "flops": sum(task.work.forward_flops(shape, None)),
                "matmul_rate": device.matmul_rate(recorder.precision),
            }
