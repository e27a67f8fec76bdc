"""A plan in words and a table."""

from collections.abc import Iterable, Sequence

from pvminer_fast.planning.estimate import Estimate
from pvminer_fast.planning.plan import Plan

BOUNDS = {"gpu": "the GPU", "host": "Python", "communication": "communication"}


def figure(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def print_columns(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Never folded to the terminal's width, so that it reads the same in a job's log."""
    cells = [header, *(list(map(str, line)) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.rjust, line, widths)).rstrip())
    print()


def _cells(one: Estimate) -> list[object]:
    speed = [*map(figure, (one.pairs_per_second, one.hours, one.gpu_hours)), f"{one.communication_share:.0%}"]
    memory = figure(one.peak_memory_gib) if one.fits else "too much"
    return [one.gpus, one.nodes, one.examples_per_step, memory, *(speed if one.fits else [""] * len(speed))]


def _layout(one: Estimate) -> str:
    weights = f"sharded, gathered from {one.gather_gpus} GPU(s)" if one.sharded else "whole"
    instruction = f"once a step over {one.instruction_gpus} GPU(s)" if one.instruction_gpus else "in each micro-batch"
    passes = f"micro-batches a step: {one.micro_batches:.2g}; layers recomputed: {one.recomputed_layers}"
    return f"weights {weights}; instruction {instruction}; {passes}"


def print_plan(plan: Plan, gpu: str) -> None:
    job, asked = plan.job, plan.asked
    trained = f"LoRA rank {job.lora_rank}" if job.lora_rank else "all weights"
    parts = ", ".join(f"{name} {figure(size)}" for name, size in asked.memory_gib.items())
    lines = {
        "Model": f"{job.config.model}: {job.shape.parameters:,} parameters, {trained}",
        "Data": f"{job.example_count:,} examples of {job.data}; {asked.steps:,} steps of {asked.examples_per_step}",
        "Hardware": f"{asked.gpus} x {gpu} on {asked.nodes} node{'s' * (asked.nodes > 1)}",
        "Memory": f"{figure(asked.peak_memory_gib)} GiB a GPU ({parts})",
        "Fits": f"{'yes' if asked.fits else 'no'}: {figure(asked.usable_memory_gib)} GiB are usable",
    }
    if asked.fits:
        lines |= {
            "Layout": _layout(asked),
            "Tokens": f"{asked.tokens_per_step:,.0f} a GPU and step, {asked.token_saving:.1f}x fewer than pairwise",
            "Speed": f"{figure(asked.pairs_per_second)} pairs/s ({plan.calibration.basis(plan.cluster)}), "
            f"bound by {BOUNDS[asked.bound]}",
            "Time": f"{figure(asked.hours)} hours, {figure(asked.gpu_hours)} GPU-hours, besides start-up",
        }
    if method := plan.method:
        stages = {
            "SFT": method.sft_hours,
            "second stage": method.second_stage_hours,
            "prediction": method.prediction_hours,
            "loading for it": method.loading_hours,
        }
        parts = ", ".join(f"{name} {figure(hours)}" for name, hours in stages.items() if hours)
        lines["Whole run"] = f"{figure(method.hours)} hours ({parts})"
    for name, text in lines.items():
        print(f"{name:<10}{text}")
    header = ["GPUs", "Nodes", "Step", "GiB", "Pairs/s", "Hours", "GPU-hours", "Traffic"]
    print()
    print_columns(header, map(_cells, plan.scaling))
    print(*plan.advice(), sep="\n")
