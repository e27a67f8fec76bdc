"""`resolved_config.json`, and what it says of the reference that a stored job was trained on. No torch here."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import OTHER_OUTPUT_DIR
from pvminer_fast.files.storage import atomic, check_version
from pvminer_fast.files.writing import write_text

VERSION = 1
RECORD_FILE, SECONDS_FILE = "resolved_config.json", ".seconds.json"
START_UP = "start-up"
# A job that an earlier release began is `suspect` if it had `zero_hpz_partition_size`, and otherwise `unchecked`.
ReferenceState = Literal["sound", "wrong", "suspect", "unchecked"]


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if there is none. Its config is not validated, as it may have keys that are no longer accepted."""
    if not (path := folder / RECORD_FILE).exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        check_version(path, record["version"], VERSION)
        return record | {key: dict(record[key]) for key in ("config", "identity")}
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path} is damaged, or this command did not write it. {OTHER_OUTPUT_DIR}") from None


def write_record(folder: Path, contents: Mapping[str, Any]) -> None:
    with atomic(folder / RECORD_FILE) as partial:
        partial.write_text(json.dumps({"version": VERSION, **contents}, indent=2) + "\n")


@contextmanager
def seconds_of_job(folder: Path, hear: Callable[[dict[str, float]], None]) -> Iterator[None]:
    """Ask the job that runs within the block, in whatever process, for the seconds of its parts."""
    write_text(path := folder / SECONDS_FILE, "{}")
    try:
        yield
    finally:
        hear(json.loads(path.read_bytes()))
        path.unlink()


def tell_seconds(folder: Path, parts: Mapping[str, float]) -> None:
    """If they were asked for. Start-up is left to the asker, as it began before this process."""
    if (path := folder / SECONDS_FILE).exists():
        write_text(path, json.dumps({name: seconds for name, seconds in parts.items() if name != START_UP}))


def reference_state(record: Mapping[str, Any]) -> ReferenceState:
    zero = record.get("config", {}).get("deepspeed", {}).get("zero_optimization", {})
    size = str(zero.get("zero_hpz_partition_size"))
    return record.get("reference", "unchecked" if size in ("None", "auto", "0", "1", "0.0", "1.0") else "suspect")


def needs_audit(folder: Path, cache_is_shared: bool) -> bool:
    """Whether a finished job, which took an adapter for its reference, is worth starting to have that checked."""
    state = reference_state(read_record(folder))
    return state in ("wrong", "suspect") or (state == "unchecked" and cache_is_shared)
