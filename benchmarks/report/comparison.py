"""Setting our rows beside the peers': ratios, agreement, and whole models from slices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.cases.setups import MODELS
from pvminer_fast.planning.results import Result, latest

# The largest relative differences that count as the same computation: of log-probs, and of the gradient's norm.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (5e-4, 5e-2)}
_SAME_JOB = ("precision", "model", "layers", "workload")


def beside(row: Result, others: Sequence[Result], keys: Sequence[str]) -> list[Result]:
    """Those of `others` that ran on the same hardware as `row` and share its settings under `keys`."""
    settings = {key: row.settings[key] for key in keys}
    return [o for o in others if (o.device, o.ranks) == (row.device, row.ranks) and o.matches(**settings)]


def pairs_per_second(row: Result) -> float:
    return float(row.values["pairs"] / row.median)


def utilisation(row: Result) -> float:
    return float(row.values["flops"] / row.median / row.ranks / row.values["matmul_rate"])


def _extrapolate(slices: Sequence[Result]) -> Result:
    """Time and FLOPs are straight lines in the number of layers."""
    last = max(slices, key=lambda row: row.settings["layers"])
    layers = MODELS[last.settings["model"]].layers
    points = np.array([(row.settings["layers"], row.median, row.values["flops"]) for row in slices])
    seconds, flops = np.array([layers, 1]) @ np.polyfit(points[:, 0], points[:, 1:], 1)
    values = {key: last.values[key] for key in ("pairs", "work", "matmul_rate")} | {"flops": flops}
    changes = {"seconds": [seconds], "values": values, "settings": last.settings | {"layers": layers}}
    return last.model_copy(update=changes | {"basis": "extrapolated"})


def step_rows(rows: Sequence[Result]) -> list[Result]:
    """The newest of each, and a whole model's wherever slices of two depths were timed steadily."""
    steps, slices = latest(rows, "step"), defaultdict(list)
    for row in steps:
        if row.status == "ok" and row.steady and row.settings["layers"] < MODELS[row.settings["model"]].layers:
            slices[row.device, row.ranks, *(row.settings[key] for key in ("side", "model", "workload"))].append(row)
    return steps + [_extrapolate(group) for group in slices.values() if len(group) > 1]


@dataclass(frozen=True)
class Comparison:
    ours: Result
    peer: Result
    first_step: Result | None  # ours

    @property
    def differences(self) -> tuple[float, float] | None:
        """Relative, in the first step's log-probs and in its gradient's norm."""
        theirs = self.peer.values.get("first_step")
        if not theirs or not self.first_step:
            return None
        relative = {key: abs(self.first_step.values[key] / value - 1) for key, value in theirs.items()}
        return max(relative["logps/chosen"], relative["logps/rejected"]), relative["grad_norm"]

    @property
    def agrees(self) -> bool | None:
        limits = TOLERANCES[self.ours.settings["precision"]]
        return self.differences and all(found <= limit for found, limit in zip(self.differences, limits, strict=True))

    @property
    def speed_ratio(self) -> float:
        return pairs_per_second(self.ours) / pairs_per_second(self.peer)

    @property
    def least_ratio(self) -> float:
        """Against the shortest step that the peer's search estimated for any setting, if that beats the timed one."""
        estimates = [tried["seconds"] for tried in self.peer.values.get("tried", []) if tried["seconds"]]
        return self.speed_ratio * float(min([self.peer.median, *estimates])) / self.peer.median

    @property
    def flop_ratio(self) -> float:
        return float(self.peer.values["flops"] / self.ours.values["flops"])


def comparisons(rows: Sequence[Result]) -> list[Comparison]:
    steps = [row for row in step_rows(rows) if row.status == "ok" and row.matches(variant="default")]
    first_steps = [row for row in latest(rows, "first_step") if row.status == "ok"]
    return [
        Comparison(ours, peer, next(iter(beside(ours, first_steps, _SAME_JOB)), None))
        for ours in steps
        if ours.matches(side="ours")
        for peer in beside(ours, steps, _SAME_JOB)
        if peer is not ours
    ]
