"""`plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pvminer_fast.commands.options import Overrides
from pvminer_fast.costs.hardware import GPUS, Cluster

app = typer.Typer()


@app.command()
def plan(
    overrides: Overrides = None,
    model: Annotated[
        str | None, typer.Option(help="Such as llama-3.1-8b, or a folder, config.json or hub name.")
    ] = None,
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(GPUS)}.")] = "h100-80gb",
    gpus: Annotated[int, typer.Option(min=1, help="Over all nodes.")] = 1,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="By default 8, or 4 for a card without NVLink.")
    ] = None,
    interconnect: Annotated[str, typer.Option(help="Such as ethernet-100, or a node's GB/s.")] = "infiniband-400",
    config: Annotated[str | None, typer.Option(help="Plan this config, on its own data.")] = None,
    workload: Annotated[str | None, typer.Option(help="Generated data instead: pv-miner, short or chat.")] = None,
    examples: Annotated[int, typer.Option(min=1, help="How many examples of generated data.")] = 1100,
    examples_per_gpu: Annotated[int | None, typer.Option(min=1, help="Let the step grow with the GPUs.")] = None,
    results: Annotated[Path | None, typer.Option(help="Calibrate by your own benchmark results.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write a config and a SLURM script to this folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate memory, speed and cost on a cluster, without a GPU or the model's weights."""
    from pvminer_fast.commands.plan_tables import print_plan
    from pvminer_fast.planning.calibration import calibrate
    from pvminer_fast.planning.inputs import describe_job
    from pvminer_fast.planning.job_files import CONFIG, SCRIPT, write_job_files
    from pvminer_fast.planning.plan import make_plan

    cluster = Cluster.named(gpu, gpus, gpus_per_node, interconnect)
    calibration = calibrate(cluster, results)
    job = describe_job(model, config, overrides or (), workload, examples, examples_per_gpu)
    answer = make_plan(job, cluster, calibration)
    if as_json:
        print(json.dumps(answer.as_json(), indent=2))
    else:
        print_plan(answer, gpu)
    if output:
        write_job_files(answer, output)
        typer.echo(f"Wrote {output / CONFIG}. Start it with `sbatch {output / SCRIPT}`.", err=True)
