"""The figures of `metrics.jsonl` for W&B and MLflow, through accelerate's trackers. They are given numbers only."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from pvminer_fast.config import Config
from pvminer_fast.config.schema import flatten
from pvminer_fast.errors import UserError

log = logging.getLogger(__name__)
PROJECT = "pvminer-fast"
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# W&B would otherwise send the terminal's output, the command line, the code and a description of the machine.
_WANDB = {
    "console": "off", "save_code": False, "disable_code": True, "disable_git": True, "sync_tensorboard": False,
    "x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True, "x_save_requirements": False,
}  # fmt: skip


def check_installed(config: Config) -> None:
    for name in (name for name in config.report_to if not find_spec(name)):
        raise UserError(f"report_to: {name} is not installed. Run `pip install {name}`, or leave it out.")


class Trackers:
    """For the first rank. One that fails once the job is under way is dropped, and training goes on."""

    def __init__(self, config: Config) -> None:
        self._trackers: list[Any] = []
        settings = {key: value for key, value in flatten(config.result_settings) if isinstance(value, int | float)}
        for name in dict.fromkeys(config.report_to):
            try:
                self._trackers.append(tracker := _tracker(name, config))
                tracker.start()
                tracker.store_init_configuration(settings)
            except Exception as error:  # each has errors of its own
                self.close()
                raise UserError(f"report_to: {name} could not start ({type(error).__name__}: {error})") from None

    def write(self, figures: Mapping[str, float], prefix: str = "") -> None:
        values = {prefix + name: float(value) for name, value in figures.items() if name != "step"}
        for tracker in list(self._trackers):
            mark = "." if tracker.name == "mlflow" else "/"  # in its file store, `loss/gate` would make `loss` a folder
            try:
                tracker.log({name.replace("/", mark): value for name, value in values.items()}, int(figures["step"]))
            except Exception as error:
                log.warning("%s failed (%s), and gets no more figures.", tracker.name, type(error).__name__)
                self._trackers.remove(tracker)

    def close(self) -> None:
        for tracker in self._trackers:
            with suppress(Exception):  # it must not cost the trained model
                tracker.finish()


def _tracker(name: str, config: Config) -> Any:
    os.environ.update(_NO_TELEMETRY | dict(os.environ))
    from accelerate import PartialState, tracking

    PartialState()  # without which a tracker refuses to log
    run = config.output_dir.absolute().name
    if name == "mlflow":
        return tracking.MLflowTracker(PROJECT, run_name=run)
    project, run = os.environ.get("WANDB_PROJECT", PROJECT), os.environ.get("WANDB_NAME", run)
    return tracking.WandBTracker(project, name=run, dir=config.output_dir, settings=_WANDB)
