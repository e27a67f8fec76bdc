"""Checkpoints.

A checkpoint has a safetensors file for each trained parameter: its fp32 weight and Adam's two moments, whole and
flattened. So it holds no frozen weight and no code, and opens on any number of ranks.
"""

import json
from itertools import product
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import abandon, begin, check_version, os_errors, partial_path, publish, remove, sync
from pvminer_fast.training import ranks
from pvminer_fast.training.engine import MOMENTS, Engine
from pvminer_fast.training.trainer import Trainer

VERSION = 1
PARTS = ("weight", *MOMENTS)
STATE_FILE = "checkpoint.json"


def _is_complete(checkpoint: Path) -> bool:
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        check_version(checkpoint, state["version"], VERSION)
        for name in state["parameters"]:
            with safe_open(checkpoint / f"{name}.safetensors", "pt"):  # checks the file's length against its header
                pass
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    return True


def complete_checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    return [checkpoint for checkpoint in sorted(folder.glob("step-*")) if _is_complete(checkpoint)]


def prune_checkpoints(folder: Path, keep: int) -> None:
    for old in complete_checkpoints(folder)[:-keep]:
        remove(old)


def _gather_own(engine: Engine, names: list[str]) -> dict[str, Tensor]:
    """Gather each of the parameters, and keep the one at this rank's place, if there is one."""
    own = {}
    for (place, name), part in product(enumerate(names), PARTS):
        whole = engine.whole(name, part)
        if place == ranks.rank():
            own[part] = whole.flatten().cpu()
    return own


def _write_parameters(engine: Engine, folder: Path) -> str | None:
    """Return why this rank could not write, if so. It still gathers with the others, so that all stop together.

    In a round each rank gets one parameter, and then all write at once, with no collective between the writes. A round
    takes as long as its largest file, so parameters of one size go together.
    """
    names, failure = sorted(engine.parameters, key=engine.size, reverse=True), None
    for start in range(0, len(names), ranks.count()):
        if (tensors := _gather_own(engine, names[start : start + ranks.count()])) and not failure:
            path = folder / f"{names[start + ranks.rank()]}.safetensors"
            try:
                with os_errors(path):
                    save_file(tensors, path)
                sync(path)  # the first rank cannot flush what another node has cached
            except OSError as error:
                failure = error.strerror
        del tensors
    return failure


def save_checkpoint(trainer: Trainer, folder: Path) -> None:
    checkpoint = folder / f"step-{trainer.done:08d}"
    partial, engine = partial_path(checkpoint), trainer.engine

    def finish() -> None:
        state = {"version": VERSION, "step": trainer.done, "parameters": list(engine.parameters)}
        (partial / STATE_FILE).write_text(json.dumps(state | {"objective": trainer.state}))
        publish(checkpoint)
        prune_checkpoints(folder, trainer.config.training.keep_checkpoints)

    ranks.on_first(lambda: begin(checkpoint).mkdir())
    if failure := next(filter(None, ranks.from_all(_write_parameters(engine, partial))), None):
        ranks.on_first(lambda: abandon(checkpoint))
        raise UserError(f"Cannot write {checkpoint}: {failure}. Earlier checkpoints are whole; mend that and resume.")
    ranks.on_first(finish)


def load_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """The order of examples, the learning rate and any random numbers follow from the step."""
    state = json.loads((checkpoint / STATE_FILE).read_bytes())
    trainer.done, trainer.state = state["step"], state.get("objective", {})
    trainer.engine.start_adam(trainer.done)
    for name in trainer.engine.parameters:
        with safe_open(checkpoint / f"{name}.safetensors", "pt") as file:
            for part in PARTS:
                trainer.engine.assign(name, file.get_slice(part), part)
