"""What the lines of all tables share."""

from collections.abc import Sequence

from benchmarks.cases.setups import MODELS
from pvminer_fast.planning.results import Result, latest

Line = dict[str, str]
Rows = Sequence[Result]


def spread_of(row: Result) -> str:
    return "" if row.spread is None else f"{row.spread:.0%} of {row.repeats}"


def finished(rows: Rows, kind: str) -> list[Result]:
    return [row for row in latest(rows, kind) if row.status == "ok"]


def job_of(row: Result) -> Line:
    model = row.settings["model"]
    layers = row.settings.get("layers", MODELS[model].layers)
    name = model if layers == MODELS[model].layers else f"{model}, depth {layers}"
    return {"Model": name, "Workload": row.settings.get("workload", "")}
