"""Where one step of our trainer spends the device's time and the host's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases.our_steps import VARIANTS, open_trainer
from benchmarks.cases.setups import model_shape
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.training import ranks

_TOP = 24
_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")


def _largest(events: Sequence[Any], measure: str) -> list[dict[str, Any]]:
    microseconds: Counter[str] = Counter()
    for event in events:
        microseconds[event.name] += getattr(event, measure)
    calls = Counter(event.name for event in events)
    return [
        {"name": name[:120], "calls": calls[name], "seconds": total / 1e6}
        for name, total in microseconds.most_common(_TOP)
    ]


def summarise(events: Sequence[Any]) -> dict[str, Any]:
    """The profiler slows the host, but not the kernels."""
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    on_host = [event for event in events if event.device_type == DeviceType.CPU]
    operators = [event for event in on_host if event.name.startswith("aten::")]
    return {
        "kernel_seconds": sum(event.device_time_total for event in kernels) / 1e6,
        "kernel_launches": len(kernels),
        "operator_calls": sum(not (op.cpu_parent and op.cpu_parent.name.startswith("aten::")) for op in operators),
        "waits": sum(event.name in _WAITS for event in on_host),
        "waiting_seconds": sum(event.cpu_time_total for event in on_host if event.name in _WAITS) / 1e6,
        "kernels": _largest(kernels, "device_time_total"),
        "host": _largest(on_host, "self_cpu_time_total"),
    }


def _profile(recorder: Recorder, model: str, workload: str) -> None:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.ON_GPU else [])]
    with (
        recorder.measuring("profile", model=model, workload=workload) as row,
        open_trainer(recorder.precision, model_shape(model), workload, VARIANTS["default"], 5, 1) as trainer,
    ):
        trainer.score_reference()
        step = trainer.prepare(trainer.examples)
        row.seconds = device.time_calls(lambda: trainer.step(step), repeats=2)
        with profile(activities=activities) as profiler:
            trainer.step(step)
        row.values = summarise(profiler.events())


def profiles(recorder: Recorder, runs: Sequence[tuple[str, str]]) -> None:
    with ranks.process_group():
        for model, workload in runs:
            _profile(recorder, model, workload)
