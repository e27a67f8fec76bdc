"""Other ways to run parts of a GPU step, timed beside the present one. A winner moves into the kernels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases.candidates import attention, layers
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.planning.workloads import make_examples
from pvminer_kernels.probe import Probe

_REPEATS = 5
Way = Callable[..., Sequence[Tensor]]


def _kernel_seconds(call: Callable[[], object]) -> list[float]:
    """Without the launches, which a CUDA graph would take away."""
    if not device.ON_GPU:
        return device.time_calls(call, repeats=1, warm_ups=0)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        device.time_calls(call, _REPEATS, warm_ups=0)
    return [sum(event.device_time_total for event in profiler.key_averages()) / 1e6 / _REPEATS]


def _measure(recorder: Recorder, inputs: Sequence[Tensor], ways: Mapping[str, Way], **named: str) -> None:
    """The first way is the present one. The others' outputs and gradients are compared with its own."""
    upstreams: list[Tensor] = []
    wanted: list[Tensor] = []

    def both(way: Way) -> list[Tensor]:
        outputs = way(*inputs)
        upstreams[:] = upstreams or map(torch.randn_like, outputs)
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstreams)]

    for name, way in ways.items():
        with recorder.measuring("candidate", way=name, **named) as row:
            found = both(way)
            wanted = wanted or found
            row.values["error"] = max(map(device.relative_error, found, wanted))
            [row.values["forward_seconds"]] = _kernel_seconds(partial(way, *inputs))
            row.seconds = _kernel_seconds(partial(both, way))


def candidates(recorder: Recorder, runs: Sequence[tuple[str, str]]) -> None:
    """`runs` are (model, workload). Each part is one layer's, on one step's tree."""
    for model, name in runs:
        shape, workload, probe = MODELS[model], WORKLOADS[name], Probe(device.DEVICE, recorder.dtype)
        examples = make_examples(workload, shape.vocabulary, workload.examples)
        tree = build_micro_batch(examples, ObjectiveConfig.model_validate(workload.objective)).edges.tree
        parts = {
            "attention": attention.ways(probe, shape, torch.from_numpy(tree.subtree_end)),
            "Q, K and V": layers.projection_ways(probe, shape, len(tree.tokens)),
        }
        if device.ON_GPU:  # Liger does not run in Triton's interpreter
            parts["residual and norm"] = layers.norm_ways(probe, shape, len(tree.tokens))
        for part, (inputs, ways) in parts.items():
            _measure(recorder, inputs, ways, model=model, workload=name, part=part)
