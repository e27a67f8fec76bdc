"""The planner's tables: how well it predicts what was measured, and what it says of the paper's models."""

from collections.abc import Iterator, Sequence

from benchmarks.report.tables import MIB, Line, Table, job_of
from pvminer_fast.commands.plan_tables import BOUNDS, figure
from pvminer_fast.costs.footprint import Footprint
from pvminer_fast.costs.hardware import GPU_ALIASES, Cluster
from pvminer_fast.costs.speed import Speed
from pvminer_fast.models.memory import Batch
from pvminer_fast.models.named import MODELS
from pvminer_fast.planning.calibration import Calibration, fit, memory_model_of, predict, usable_rows
from pvminer_fast.planning.estimate import Estimate, estimate
from pvminer_fast.planning.inputs import describe_job
from pvminer_fast.planning.plan import GPU_COUNTS
from pvminer_fast.planning.results import Result, latest

Projections = dict[str, dict[str, list[Estimate]]]  # by model, then by GPU
_PLANNED_GPUS = ("a100", "b200", "h100", "h200", "l40s", "rtx4090")
_SCALED = [  # messages a step, and two numbers of GPUs
    *((model, 8, 1, 8) for model in ("qwen2.5-1.5b", "llama-3.1-8b")),
    *(("llama-3.3-70b", messages, 8, 16) for messages in (8, 16, 32, 64, 128)),
]


def predicted_peak(row: Result) -> float:
    running = Batch(**{name: value for name, value in row.values["largest"].items() if name in Batch._fields})
    footprint = Footprint(running, **row.values.get("beside", {}))
    footprint = footprint._replace(waiting=footprint.waiting and Batch(*footprint.waiting))
    return footprint.peak(memory_model_of(row), row.values["recomputed_layers"])


def _against(row: Result, unit: str, measured: float, predicted: float) -> Line:
    return job_of(row) | {
        "Variant": row.settings.get("variant", "sharded"),
        "Ranks": str(row.values["memory_model"]["ranks"]),
        f"Measured, {unit}": figure(measured),
        f"Predicted, {unit}": figure(predicted),
        "Error": f"{predicted / measured - 1:+.1%}",
    }


def _memory(rows: Sequence[Result]) -> Iterator[Line]:
    for row in [row for kind in ("step", "rank", "counted") for row in latest(rows, kind)]:
        if "memory_model" in row.values and row.values["peak_bytes"]:
            yield _against(row, "MiB", row.values["peak_bytes"] / MIB, predicted_peak(row) / MIB)


def _time(rows: Sequence[Result]) -> Iterator[Line]:
    usable, cluster = usable_rows(rows), Cluster.named("h100")
    ranks = [row for row in latest(rows, "rank") if row.status == "ok"]
    for model in dict.fromkeys(row.settings["model"] for row in usable):
        speed = fit(Speed(), [row for row in usable if not row.matches(model=model)], cluster)
        for row in [row for row in usable + ranks if row.matches(model=model)]:
            yield _against(row, "s", row.median, predict(speed, row, cluster))


def accuracy_tables(rows: Sequence[Result]) -> list[Table]:
    memory_note = "The memory model counts tensors; it is not fitted. On a CPU the profiler counts the real ones."
    tables = [
        Table("Predicted peak memory", memory_note, list(_memory(rows))),
        Table(
            "Predicted step time", "Each model is predicted from a fit to the other models alone.", list(_time(rows))
        ),
    ]
    return [table for table in tables if table.lines]


def project(calibration: Calibration) -> Projections:
    jobs = {model: describe_job(model) for model in MODELS}
    return {
        model: {
            gpu: [estimate(job, Cluster.named(gpu, count), calibration.speed) for count in GPU_COUNTS]
            for gpu in map(GPU_ALIASES.__getitem__, _PLANNED_GPUS)
        }
        for model, job in jobs.items()
    }


def planning_table(projections: Projections) -> Table:
    def cell(one: Estimate) -> str:
        return f"{figure(one.pairs_per_second)} ({one.peak_memory_gib:.0f})" if one.fits else "no fit"

    lines = [
        {"Model": model, "GPU": gpu} | {f"{one.gpus} GPU{'s' * (one.gpus > 1)}": cell(one) for one in estimates}
        for model, by_gpu in projections.items()
        for gpu, estimates in by_gpu.items()
    ]
    note = (
        "Projected pairs/s, with peak GiB a GPU in brackets. The `pv-miner` workload with 8 examples (24 pairs) for "
        "each GPU, LoRA rank 16, bf16, and 400 Gb/s InfiniBand between nodes of 8 GPUs (4 for cards without NVLink)."
    )
    return Table("Planning table", note, lines)


def scaling_table(calibration: Calibration) -> Table:
    def planned(model: str, gpus: int, messages: int, shared: str = "auto") -> Estimate:
        overrides = f"training.examples_per_step={messages}", f"training.share_instruction={shared}"
        return estimate(describe_job(model, overrides=overrides), Cluster.named("h100", gpus), calibration.speed)

    lines = []
    for model, messages, fewer, more in _SCALED:
        before, after, apart = (
            planned(model, *each) for each in ((fewer, messages), (more, messages), (more, messages, "false"))
        )
        lines.append({
            "Model": model,
            "Messages a step": str(messages),
            "GPUs": f"{more} against {fewer}",
            "Step, s": f"{figure(after.step_seconds)} against {figure(before.step_seconds)}",
            "Speed (projected)": f"{before.step_seconds / after.step_seconds:.1f}x",
            "Without sharing": f"{before.step_seconds / apart.step_seconds:.1f}x",
            "Tokens a GPU": figure(after.tokens_per_step),
            "Python": f"{after.host_share:.0%}",
            "Communication": f"{after.communication_share:.0%}",
            "Bound by": BOUNDS[after.bound],
        })  # fmt: skip
    note = (
        "Projected for H100s on the `pv-miner` workload, with the same step on both numbers of GPUs. Without sharing, "
        "the larger number has `share_instruction: false`. The last four columns are of the larger number: Python and "
        "Communication are the shares of a step in which its GPUs wait for them."
    )
    return Table("More GPUs for the same step", note, lines)
