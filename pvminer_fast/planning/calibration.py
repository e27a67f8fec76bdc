"""Fitting the speed model to benchmark results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from pvminer_fast.costs.hardware import Cluster, known_gpu
from pvminer_fast.costs.speed import Load, Speed
from pvminer_fast.costs.traffic import Exchange
from pvminer_fast.costs.work import Work
from pvminer_fast.errors import UserError
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning.results import Basis, Result, latest, read_results

SHIPPED = Path(__file__).with_name("calibration.jsonl")
_OUR_KERNELS = ("default", "dpo", "recompute", "no-recompute", "all-weights")
_PULL = 0.05  # towards the starting values, which so decide whatever the results leave open


def memory_model_of(row: Result) -> MemoryModel:
    values = row.values["memory_model"]
    return MemoryModel(**values | {"shape": ModelShape(**values["shape"])})


def usable_rows(rows: Sequence[Result]) -> list[Result]:
    """Our steps on a GPU, with the kernels that training would choose."""
    steps = [row for row in latest(rows, "step") if row.status == "ok" and row.steady and row.matches(side="ours")]
    return [row for row in steps if row.settings["variant"] in _OUR_KERNELS and row.values["peak_bytes"]]


def _case(row: Result, cluster: Cluster) -> tuple[Load, Cluster]:
    """A device that the table does not know is taken to be the cluster's."""
    gpu = known_gpu(row.device) or cluster.gpu
    model, values = memory_model_of(row), row.values
    load = Load(model, Work(**values["work"]) / model.ranks, values["micro_batches"], values["recomputed_layers"])
    load = replace(load, exchange=Exchange(**values.get("exchange", {})))
    return load, replace(cluster, gpu=gpu, gpus=row.ranks)


def predict(speed: Speed, row: Result, cluster: Cluster) -> float:
    """A `rank` row is one rank of many, timed without communication."""
    time = speed.step(*_case(row, cluster))
    return time.compute if row.kind == "rank" else time.total


def fit(start: Speed, rows: Sequence[Result], cluster: Cluster) -> Speed:
    """Least squares on relative errors, over the logarithms of the settings."""
    cases, measured = [_case(row, cluster) for row in rows], np.log([row.median for row in rows])

    def speed(moves: np.ndarray) -> Speed:
        return Speed(*(np.exp(moves) * start).tolist())

    def errors(moves: np.ndarray) -> np.ndarray:
        trial = speed(moves)
        return np.concatenate([np.log([trial.step(*case).total for case in cases]) - measured, _PULL * moves])

    return speed(least_squares(errors, np.zeros(len(start))).x)


@dataclass(frozen=True)
class Calibration:
    speed: Speed
    rows: Sequence[Result]
    source: str

    def basis(self, cluster: Cluster) -> Basis:
        """Extrapolated only from results on the same GPU and as many of them."""
        same = any(row.ranks == cluster.gpus and known_gpu(row.device) == cluster.gpu for row in self.rows)
        return "extrapolated" if same else "projected"

    def describe(self) -> str:
        if not self.rows:
            return "Speed is not calibrated: it comes from data sheets and assumed efficiencies, not from a GPU run."
        hardware = ", ".join(dict.fromkeys(f"{row.ranks} x {row.device}" for row in self.rows))
        links = "" if any(row.ranks > 1 for row in self.rows) else " Communication comes from data sheets."
        unknown = (
            ""
            if all(known_gpu(row.device) for row in self.rows)
            else " A GPU that `plan` does not know counts as the planned one."
        )
        return f"Speed is calibrated by {self.source}: {len(self.rows)} timed cases on {hardware}.{unknown}{links}"


def calibrate(cluster: Cluster, results: Path | None = None) -> Calibration:
    """The user's results, if given, start from the fit to ours."""
    rows = read_results(SHIPPED)
    speed = fit(Speed(), rows, cluster)
    if results is None:
        return Calibration(speed, rows, "the shipped results")
    if not (rows := usable_rows(read_results(results))):
        raise UserError(f"{results} has no steps timed on a GPU. Run `python -m benchmarks --output DIR 'ours/*'`.")
    return Calibration(fit(speed, rows, cluster), rows, str(results))
