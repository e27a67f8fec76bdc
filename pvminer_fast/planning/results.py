"""The one schema of benchmark results, a row a line of a JSON Lines file."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, computed_field

from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version

FORMAT_VERSION = 1
Basis = Literal["measured", "extrapolated", "projected"]
Status = Literal["ok", "out_of_memory", "failed", "timeout"]


class Result(BaseModel):
    """`kind` and `settings` say what was run, `seconds` holds each repeat, and `values` all else that was seen."""

    version: int = FORMAT_VERSION
    kind: str
    case: str
    run: str
    device: str
    ranks: int = 1
    basis: Basis = "measured"
    status: Status = "ok"
    settings: dict[str, Any] = {}
    seconds: list[float] = []
    values: dict[str, Any] = {}
    commit: str = ""
    versions: dict[str, str] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def repeats(self) -> int:
        return len(self.seconds)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def spread(self) -> float | None:
        """The range of the repeats, as a share of their median."""
        return (max(self.seconds) - min(self.seconds)) / self.median if self.repeats > 1 else None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def steady(self) -> bool:
        """Whether the median can be built on. That of a few repeats far apart may include a kernel's compilation."""
        return self.repeats > 3 or (self.spread or 0) < 0.25

    def matches(self, **settings: Any) -> bool:
        return all(self.settings.get(key) == value for key, value in settings.items())


def append_result(path: Path, result: Result) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(result.model_dump_json() + "\n")


def read_results(source: Path) -> list[Result]:
    """The rows of a file, or of every `.jsonl` file in a folder, oldest run first."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder. Give the --output folder of `python -m benchmarks`.")
    rows = []
    for path in sorted(source.glob("*.jsonl")) if source.is_dir() else [source]:
        for number, line in enumerate(path.read_bytes().splitlines(), start=1):
            try:
                values = json.loads(line)
                check_version(path, values["version"], FORMAT_VERSION)
                rows.append(Result.model_validate(values))
            except (ValueError, KeyError, TypeError, ValidationError):
                raise UserError(f"{path}, line {number} is not a benchmark result. Remove it.") from None
    return sorted(rows, key=lambda row: row.run)


def latest(rows: Iterable[Result], kind: str) -> list[Result]:
    """The newest row of a kind for each device, rank count and settings."""
    found = {(r.device, r.ranks, json.dumps(r.settings, sort_keys=True)): r for r in rows if r.kind == kind}
    return list(found.values())
