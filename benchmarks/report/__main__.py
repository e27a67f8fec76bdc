"""`python -m benchmarks.report`."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.command import run_command
from benchmarks.harness.runner import ROOT
from benchmarks.report.pages import PAGE, write_report
from pvminer_fast.planning.calibration import SHIPPED, usable_rows
from pvminer_fast.planning.results import read_results


def report(
    results: Annotated[Path, typer.Option(help="A results file, or a folder of them.")] = ROOT / "benchmarks/results",
    output: Annotated[Path, typer.Option(help="The folder for the pages and plots.")] = ROOT / "docs/report",
    ship: Annotated[bool, typer.Option("--ship", help="Also make these results the planner's own.")] = False,
) -> None:
    """Write the report as Markdown and HTML."""
    rows = read_results(results)
    write_report(rows, output)
    if ship:
        SHIPPED.write_text("".join(f"{row.model_dump_json()}\n" for row in usable_rows(rows)), encoding="utf-8")
    print(f"Wrote {output / PAGE}")


if __name__ == "__main__":
    run_command(report, "python -m benchmarks.report")
