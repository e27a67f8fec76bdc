"""The tables on computing the instruction once a step."""

from collections.abc import Iterator
from statistics import median

from benchmarks.report.lines import Line, Rows, finished, job_of, spread_of
from pvminer_fast.commands.plan_tables import figure


def shared_steps(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "sharing"):
        found, speeds = row.values, row.values["speeds"]
        yield {
            "Model": job_of(row)["Model"],
            "Ranks": str(row.settings["of"]),
            "Messages": str(found["messages"]),
            "Side": row.settings["side"],
            "Micro-batches": f"{found['micro_batches']:g}",
            "Tokens": figure(found["tokens/computed"]),
            "Step, s": figure(row.median),
            "Speed": f"{figure(median(speeds))}x ({figure(min(speeds))} to {figure(max(speeds))})",
            "Difference": f"{found['error']:.0e}",
        }


def host_parts(rows: Rows) -> Iterator[Line]:
    for row in finished(rows, "host"):
        yield {"Part": row.settings["part"], "Host time, ms": figure(1e3 * row.median), "Spread": spread_of(row)}
