"""The stages that hold a model. Each is a process of its own, which gives its memory back when it ends."""

import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

import pvminer_fast
from pvminer_fast.config import Config
from pvminer_fast.errors import STOPPED_STATUS, Stopped, UserError
from pvminer_fast.files.storage import make_folder
from pvminer_fast.training.stopping import STOP_SIGNALS, handling

# A scheduler may signal the child alone, even before it can handle that. A launcher then reports 128 plus the number.
_STOPS = (STOPPED_STATUS, -signal.SIGTERM, -signal.SIGUSR1, 128 + signal.SIGTERM, 128 + signal.SIGUSR1)


def train_in_process(config: Config) -> None:
    """Train under the config's launcher. The config's file lies in `output_dir`, where every node can read it."""
    script = str(Path(pvminer_fast.__file__).with_name("train.py"))
    command = [*shlex.split(config.launcher), script] if config.launcher else [sys.executable, script]
    make_folder(config.output_dir)
    with tempfile.NamedTemporaryFile("wb", dir=config.output_dir, prefix=".config-", suffix=".yaml") as file:
        yaml.safe_dump(config.model_dump(mode="json"), file, encoding="utf-8")
        file.flush()
        _wait([*command, "--config", file.name], "Training")


def predict_in_process(config: Config, model: Path, data: Path, output: Path) -> None:
    options = {"model": model, "data": data, "output": output, **config.predict.model_dump(exclude_defaults=True)}
    options |= {"base": config.base_model} if config.base_model else {}
    flags = ["--overwrite", "--other-prompt", *["--skip-too-long"] * (config.data.too_long == "drop")]
    _wait(
        [sys.executable, "-m", "pvminer_fast", "predict", *_spell(options), *prompt_options(config), *flags],
        "Prediction",
    )


def prompt_options(config: Config) -> list[str]:
    """The options with which `predict` builds the prompt that this config trains on."""
    return _spell(config.data.model_dump(include={"codebook", "template", "system"}, exclude_none=True))


def _spell(options: Mapping[str, object]) -> list[str]:
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in named.items()
    ]


def _wait(command: Sequence[str], what: str) -> None:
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
        raise Stopped(f"in {what.lower()}")
    if status:
        raise UserError(f"{what} ended with status {status}; the cause is above. The same command resumes.")
