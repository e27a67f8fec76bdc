"""Where the time of a `run` or a `compare` went."""

from os import PathLike
from pathlib import Path

from pydantic import BaseModel

from pvminer_fast.errors import UserError
from pvminer_fast.files.stopwatch import add_seconds
from pvminer_fast.pipeline.ledger import BETWEEN, EARLIER, LEDGER_FILE, REST, Ledger
from pvminer_fast.pipeline.results import VOTED

_STAGES = {  # by how the name of its output starts
    "data/": "split",
    "check.": "check",
    "confusions.": "pairs",
    "pairs": "pairs",
    "results.": "scores",
    "model": "export",
    "report.": "report",
    "comparison.": "report",
}


class Timing(BaseModel):
    stages: dict[str, dict[str, float]]  # seconds by stage, then by part
    untimed: list[str]  # stages with an output from a release that kept no times

    @property
    def total(self) -> float:
        return sum(sum(parts.values()) for parts in self.stages.values())

    @property
    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = []
        for stage, parts in self.stages.items():
            seconds = sum(parts.values())
            named = ", ".join(f"{part} {spent:,.1f}" for part, spent in parts.items() if part != REST)
            rows.append([stage, f"{seconds:,.1f}", f"{seconds / (self.total or 1):.0%}", named])
        return ["Time", "Seconds", "Share", "Of which"], [*rows, ["total", f"{self.total:,.1f}", "", ""]]

    @property
    def notes(self) -> list[str]:
        return [f"An earlier release kept no times for: {', '.join(self.untimed)}."] if self.untimed else []


def read_timing(output_dir: str | PathLike[str]) -> Timing:
    """The seconds of every start in this folder. Those of a comparison's seeds, or of a run's folds, are added up."""
    folder = Path(output_dir).expanduser()
    if not (paths := [path for part in ("seed-*/", "fold-*/", "") for path in sorted(folder.glob(part + LEDGER_FILE))]):
        raise UserError(f"{folder} has no {LEDGER_FILE}. Give the `output_dir` of a `run` or a `compare`.")
    stages: dict[str, dict[str, float]] = {}
    untimed = []
    for ledger in (Ledger(path.parent) for path in paths):
        untimed += [_stage(name) for name in ledger.keys() if name not in ledger.seconds]  # noqa: SIM118
        for name, parts in ledger.seconds.items():
            if not name.startswith(f"{EARLIER}/"):
                add_seconds(stages.setdefault(_stage(name), {}), parts)
    in_order = sorted(stages.items(), key=lambda item: item[0] == BETWEEN)
    return Timing(stages=dict(in_order), untimed=list(dict.fromkeys(untimed)))


def _stage(name: str) -> str:
    if name.startswith("predictions/"):
        model, _, split = Path(name).stem.rpartition("-")
        return f"{'vote' if model.endswith(VOTED) else 'predict'} on {split}"
    return next((stage for start, stage in _STAGES.items() if name.startswith(start)), name)
