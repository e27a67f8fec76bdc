"""The answer of `plan`: the asked-for cluster, the others around it, and what follows from them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from pvminer_fast.costs.hardware import Cluster
from pvminer_fast.planning.calibration import Calibration
from pvminer_fast.planning.estimate import Estimate, estimate
from pvminer_fast.planning.inputs import MOST_GPUS, Job
from pvminer_fast.planning.method import Method, plan_method

GPU_COUNTS = tuple(2**power for power in range(MOST_GPUS.bit_length()))
WORTHWHILE = 1.5  # the speed-up under which twice the GPUs are said not to help
_SPEED_KEYS = ("step_seconds", "pairs_per_second", "hours", "gpu_hours", "communication_share", "host_share", "bound")


def _as_json(one: Estimate) -> dict[str, Any]:
    return asdict(one) | ({} if one.fits else dict.fromkeys(_SPEED_KEYS))


@dataclass(frozen=True)
class Plan:
    job: Job
    cluster: Cluster
    calibration: Calibration
    asked: Estimate
    scaling: list[Estimate]
    doubled: Estimate  # twice the GPUs on the same step
    method: Method | None  # None for ready-made pairs, or where the job does not fit

    @property
    def smallest(self) -> Estimate | None:
        return next((one for one in self.scaling if one.fits), None)

    def advice(self) -> Iterator[str]:
        asked, smallest, training = self.asked, self.smallest, self.job.config.training
        if smallest:
            yield f"The smallest set-up that fits has {smallest.gpus} of these GPUs."
        elif self.job.config.objective.uses_samples:
            yield "`reward` needs whole weights on each GPU, and they do not fit. Try `objective.name=pvminer`."
        else:
            remedy = (
                "`quantize=nf4`, " * (not (self.job.nf4 or self.job.shape.expert_parameters))
                if self.job.lora_rank
                else "LoRA, "
            ) + "`auto` micro-batches and recomputation"
            yield f"It does not fit on {self.scaling[-1].gpus} of these GPUs. Try {remedy}, or a larger GPU."
        if asked.fits:
            yield self._on_more_gpus()
        if self.method and not self.method.fits:
            needed = f"{self.method.prediction_gpus} GPU(s) of one node"
            yield f"This stage fits, but `run` would not: it also trains SFT, and predicts on {needed}."
        if training.offload != "none" or training.kernels == "torch":
            yield "The times leave out the cost of `training.offload` and of `training.kernels: torch`."
        yield self.calibration.describe()

    def _on_more_gpus(self) -> str:
        asked, doubled = self.asked, self.doubled
        gain = asked.step_seconds / doubled.step_seconds
        figure = f"{doubled.gpus} GPUs would be {gain:.1f}x as fast at {asked.examples_per_step} examples a step"
        if gain >= WORTHWHILE:
            return f"{figure}."
        if doubled.gpus > asked.examples_per_step and not doubled.instruction_gpus:
            reason = "some would have no example"
        elif doubled.communication_share > max(0.25, doubled.host_share):
            reason = f"{doubled.communication_share:.0%} of a step would be communication"
        elif doubled.host_share > 0.25:
            reason = f"each would wait for Python for {doubled.host_share:.0%} of a step"
        elif doubled.instruction_share > 0.25 and doubled.instruction_gpus < doubled.gpus:
            who = "node" if doubled.instruction_gpus > 1 else "GPU"
            reason = f"each {who} computes the instruction itself, {doubled.instruction_share:.0%} of its tokens"
        elif doubled.gpus > asked.examples_per_step:
            reason = "the longest example would set the pace"
        else:
            reason = "each would have too little to do"
        return f"More GPUs will not help much unless the step grows too: {figure}, as {reason}."

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.job.config.model,
            "parameters": self.job.shape.parameters,
            "lora_rank": self.job.lora_rank,
            "examples": self.job.example_count,
            "basis": self.calibration.basis(self.cluster),
            **_as_json(self.asked),
            "method": self.method and asdict(self.method) | {"hours": self.method.hours},
            "smallest_gpus": self.smallest and self.smallest.gpus,
            "scaling": [_as_json(one) for one in self.scaling],
            "advice": list(self.advice()),
        }


def make_plan(job: Job, cluster: Cluster, calibration: Calibration) -> Plan:
    counts = sorted({*GPU_COUNTS, cluster.gpus})
    scaling = [estimate(job, replace(cluster, gpus=count), calibration.speed) for count in counts]
    asked = scaling[counts.index(cluster.gpus)]
    doubled = estimate(
        job.with_step(asked.examples_per_step), replace(cluster, gpus=2 * cluster.gpus), calibration.speed
    )
    method = plan_method(job, cluster, calibration.speed, asked) if job.whole_method and asked.fits else None
    return Plan(job, cluster, calibration, asked, scaling, doubled, method)
