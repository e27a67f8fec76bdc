"""`train`, `launch` and `doctor`."""

from typing import Annotated

import typer

from pvminer_fast.commands.method import run
from pvminer_fast.commands.options import ConfigFile, Overrides
from pvminer_fast.config import load_config
from pvminer_fast.files.digests import KNOWN
from pvminer_fast.training.process import interpret_without_a_gpu
from pvminer_fast.training.versions import versions

app = typer.Typer()


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # deepspeed adds it
    digest: Annotated[list[str] | None, typer.Option(hidden=True)] = None,  # `run` has read the weights already
) -> None:
    """Train a model, or resume where the same command stopped."""
    from pvminer_fast import training
    from pvminer_fast.training.stopping import stop_signal

    with stop_signal():  # a rank that died of a signal now would leave the others waiting for it
        settings = load_config(config, overrides or ())
        if settings.training.kernels == "triton":
            interpret_without_a_gpu()
        KNOWN.update(entry.partition(":")[::2] for entry in digest or ())
        training.train(settings)


@app.command(hidden=True)
def launch(config: ConfigFile, overrides: Overrides = None) -> None:
    """What the SLURM script starts, once: `run` on annotated messages, or `train` under the launcher on pairs."""
    from pvminer_fast.annotations.sources import Split
    from pvminer_fast.pipeline.processes import prepare_process, train_in_process

    settings = load_config(config, overrides or ())
    if Split(settings.data, "train").holds_pairs:
        prepare_process(settings)
        train_in_process(settings)
    else:
        run(config, overrides)


@app.command()
def doctor() -> None:
    """Print the versions, and check each kernel against its reference."""
    for name, version in versions().items():
        print(f"{name:<22}{version}")
    interpret_without_a_gpu()
    from pvminer_fast.training.doctor import describe_device, diagnose

    print(f"{'device':<22}{describe_device()}\n")
    healthy = True
    for name, needed, passed, seen in diagnose():
        print(f"{name:<26}{'ok' if passed else 'FAILED' if needed else 'unused':<8}{seen}", flush=True)
        healthy &= passed or not needed
    if not healthy:
        print("\nTraining will refuse these kernels. Set `training.kernels: torch`, and please report this output.")
        raise typer.Exit(1)
