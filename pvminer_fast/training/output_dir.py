"""`output_dir`: one job at a time, and never a mixture of two different runs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import xxhash

from pvminer_fast.batching.steps import Examples
from pvminer_fast.config import RESULT_KEYS, Config
from pvminer_fast.errors import UserError
from pvminer_fast.storage import atomic, check_version, lock_output_dir
from pvminer_fast.training import ranks
from pvminer_fast.training.checkpoints import complete_checkpoints
from pvminer_fast.training.reference import example_key
from pvminer_fast.versions import versions

VERSION = 1
RECORD_FILE = "resolved_config.json"
_OURS = ("adapter", "adapters", "model", "checkpoints", "metrics.jsonl", "validation.jsonl")


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def run_identity(config: Config, examples: Examples, fingerprint: str, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that changes the trained weights by more than rounding."""
    settings = config.model_dump(mode="json", include={"seed": True, "objective": True, "training": set(RESULT_KEYS)})
    settings["deepspeed.gradient_clipping"] = config.deepspeed.get("gradient_clipping")
    data = xxhash.xxh3_128_hexdigest("".join(map(example_key, examples)).encode())
    return {"model": fingerprint, **dict(_flatten(settings)), **resolved, "data.train": data}


class OutputDir:
    def __init__(self, config: Config) -> None:
        self.config, self.path = config, config.output_dir
        self.checkpoints, self.adapters = self.path / "checkpoints", self.path / "adapters"
        self.result = self.path / ("adapter" if config.lora else "model")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:

            def lock() -> None:
                stack.enter_context(lock_output_dir(self.path / ".train.lock"))

            ranks.on_first(lock)
            yield

    def claim(self, identity: Mapping[str, Any]) -> Path | None:
        """Record this run, and return what it can go on from: its result, its last checkpoint or nothing."""
        record = self.path / RECORD_FILE
        finished = [path for path in (self.path / "adapter", self.path / "model") if path.exists()]
        progress = [*complete_checkpoints(self.checkpoints), *finished]
        if not record.exists():
            if foreign := [name for name in _OURS if (self.path / name).exists()]:
                raise UserError(f"{self.path / foreign[0]} was not written by this job. Choose another `output_dir`.")
        elif progress or any(self.adapters.glob("step-*")):
            self._refuse_changes(record, identity)
        if not finished:
            contents = {"config": self.config.model_dump(mode="json"), "identity": identity, "versions": versions()}
            with atomic(record) as partial:
                partial.write_text(json.dumps({"version": VERSION, **contents}, indent=2) + "\n")
        return progress[-1] if progress else None

    def _refuse_changes(self, record: Path, identity: Mapping[str, Any]) -> None:
        earlier = json.loads(record.read_bytes())
        check_version(record, earlier["version"], VERSION)
        changes = [
            f"`{key}` has other contents"
            if key in ("model", "data.train")
            else f"`{key}` was {old}, not {identity[key]}"
            for key, old in earlier["identity"].items()
            if identity.get(key, old) != old
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(changes)}. Undo that, or change `output_dir`."
            )
