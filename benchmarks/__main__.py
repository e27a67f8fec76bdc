"""`python -m benchmarks`: run the suite on this machine, or under `deepspeed --module benchmarks` on many GPUs."""

import subprocess
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.command import run_command
from benchmarks.harness.runner import LOG, RESULTS, ROOT, Case, Options, run_cases
from benchmarks.suite import cpu_cases, gpu_cases, smoke_cases
from pvminer_fast.errors import UserError
from pvminer_fast.planning.results import read_results


def _select(suite: list[Case], patterns: list[str]) -> list[Case]:
    """In the order of the patterns. A peer that is not installed is left out."""
    chosen = {}
    for pattern in patterns:
        matching = [case for case in suite if fnmatch(case.name, pattern)]
        if not matching:
            raise UserError(f"No case is named like `{pattern}`. The cases are {', '.join(c.name for c in suite)}.")
        for case in matching:
            if missing := next((package for package in case.packages if not find_spec(package)), case.lacking):
                print(f"{case.name}: left out, as {missing} is missing")
            else:
                chosen[case.name] = case
    return list(chosen.values())


def _commit() -> str:
    status, described = subprocess.getstatusoutput(f"git -C '{ROOT}' describe --always --dirty")
    return "unknown" if status else described


def run(
    output: Annotated[Path, typer.Option(help=f"The folder for {RESULTS} and {LOG}. A later call continues there.")],
    patterns: Annotated[list[str] | None, typer.Argument(help="Only the cases named like 'ours/*'.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Start no case that would end later than this.")] = 9,
    smoke: Annotated[bool, typer.Option("--smoke", help="The same code on tiny shapes.")] = False,
    commit: Annotated[str | None, typer.Option(help="What to record in a copy without git's history.")] = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # deepspeed adds it
) -> None:
    """Run the GPU tests and the benchmarks, most important first; without a GPU, the CPU comparison."""
    import torch

    from benchmarks.report.summary import print_summary
    from pvminer_fast.models.precision import choose_dtype

    on_gpu = torch.cuda.device_count() > 0  # unlike most calls, this one takes no memory on the GPU
    suite = smoke_cases() if smoke else gpu_cases() if on_gpu else cpu_cases()
    precision = "bf16" if on_gpu or choose_dtype("auto", torch.device("cpu")) == torch.bfloat16 else "fp32"
    options = Options(output, precision, commit or _commit(), 60 * minutes, ahead=3 if on_gpu else 0)
    if outcomes := run_cases(_select(suite, patterns or ["*"]), options):
        print_summary(read_results(output / RESULTS), outcomes)
    if failed := [name for name, outcome in outcomes.items() if outcome in ("failed", "timeout")]:
        raise UserError(f"{', '.join(failed)} did not finish. See {output / LOG}.")


if __name__ == "__main__":
    run_command(run, "python -m benchmarks")
