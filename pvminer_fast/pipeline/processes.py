"""Where a stage trains: in this process, or in those of the config's launcher."""

import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil
import yaml

import pvminer_fast
from pvminer_fast import training
from pvminer_fast.config import Config
from pvminer_fast.errors import STOPPED_STATUS, Stopped, UserError
from pvminer_fast.files.digests import KNOWN
from pvminer_fast.files.storage import make_folder
from pvminer_fast.training.process import interpret_without_a_gpu, use_growing_segments
from pvminer_fast.training.stopping import STOP_SIGNALS, handling, stop_signal

# A scheduler may signal the child alone, even before it can handle that. A launcher then reports 128 plus the number.
_STOPS = (STOPPED_STATUS, -signal.SIGTERM, -signal.SIGUSR1, 128 + signal.SIGTERM, 128 + signal.SIGUSR1)


def prepare_process(config: Config) -> None:
    """Call it before any stage, as the check imports Triton, and a resumed run may predict before it trains."""
    use_growing_segments()
    if not config.launcher and "triton" in (config.training.kernels, config.sft_training.kernels):
        interpret_without_a_gpu()  # a launcher's ranks decide for themselves, as they may have GPUs that we lack


def train_in_process(config: Config) -> None:
    if config.launcher:
        _launch(shlex.split(config.launcher), config)
        return
    with stop_signal() as stop, redirect_stdout(sys.stderr):  # standard output is for the scores
        training.train(config)
        stop.check("after training")  # the last step does not stop for one


def _launch(launcher: Sequence[str], config: Config) -> None:
    """The config's file lies in `output_dir`, where every node can read it."""
    script = str(Path(pvminer_fast.__file__).with_name("train.py"))
    digests = [f"--digest={stamp}:{value}" for stamp, value in KNOWN.items()]
    make_folder(config.output_dir)
    with tempfile.NamedTemporaryFile("wb", dir=config.output_dir, prefix=".config-", suffix=".yaml") as file:
        yaml.safe_dump(config.model_dump(mode="json"), file, encoding="utf-8")
        file.flush()
        _wait([*launcher, script, *digests, "--config", file.name])


def _wait(command: Sequence[str]) -> None:
    """Run the command. SIGTERM and SIGUSR1 go on to it, and training then saves and stops."""
    # srun kills its tasks on SIGTERM, and hands SIGUSR1 to them. The other launchers hand on only SIGTERM.
    stop = signal.SIGUSR1 if any(Path(word).name == "srun" for word in command) else signal.SIGTERM
    children: list[subprocess.Popen[bytes]] = []
    received, ranks = [], []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for child in children if number != signal.SIGINT else ():  # a terminal sends Ctrl-C to the child itself
            with suppress(psutil.NoSuchProcess):
                ranks.extend(psutil.Process(child.pid).children(recursive=True))
            child.send_signal(stop)

    try:
        with handling(STOP_SIGNALS, forward):
            children.append(subprocess.Popen(command, stdout=2))  # our own standard output is for the scores
            if received:
                children[0].send_signal(stop)
            status = children[0].wait()
            psutil.wait_procs(ranks)  # `deepspeed` dies at once, and they are still saving
    except OSError as error:
        raise UserError(f"launcher: cannot start `{command[0]}`: {error.strerror}.") from None
    if received or status in _STOPS:
        raise Stopped("in training")
    if status:
        raise UserError(f"Training ended with status {status}; the cause is above. The same command resumes.")
