"""Peak memory without a GPU: PyTorch's profiler counts every tensor of a real step on the CPU."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.cases.our_steps import VARIANTS, describe_memory, open_trainer, pretend_ranks, skip_reference
from benchmarks.cases.setups import model_shape
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks


def count_peak(precision: str, shape: ModelShape, workload: str, variant: str) -> dict[str, Any]:
    """Over a step in which the optimizer has its state, and ZeRO-3 knows the order of the layers.

    Counting starts before the model exists.
    """
    device.release()  # or an earlier trainer's garbage would be counted off
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        open_trainer(precision, shape, workload, VARIANTS[variant], steps=3, data_steps=1) as trainer,
    ):
        skip_reference(trainer)
        step = trainer.prepare(trainer.examples)
        for _ in range(1 + trainer.setup.zero_holds_model):
            trainer.step(step)
        with record_function("counted step"):
            trainer.step(step)
    recorded: Any = profiler.profiler
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "counted step")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = zip(changes, accumulate(event.nbytes() for event in changes), strict=True)
    peak = max(total for event, total in totals if event.start_ns() >= start)
    return describe_memory(trainer, [step], peak)


def live_tensors(recorder: Recorder, runs: Sequence[tuple[str, int | None, str, str]], count: int = 1) -> None:
    """`runs` are (model, layers, workload, variant), each on the first of `count` ranks."""
    pretend_ranks(count)
    with ranks.process_group():
        for model, layers, workload, variant in runs:
            shape = model_shape(model, layers)
            named = {"model": model, "layers": shape.layers, "workload": workload, "variant": variant, "of": count}
            with recorder.measuring("counted", **named) as row:
                row.values = count_peak(recorder.precision, shape, workload, variant)
