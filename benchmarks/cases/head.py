"""The head alone, forward and backward under a signed upstream gradient: ours against the exact per-token peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases.models import seeded_normal
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.planning.results import Result
from pvminer_fast.planning.workloads import make_examples
from pvminer_kernels import score_answers, token_logprobs
from pvminer_kernels.head.reference import token_logprobs as full_logits

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
_CHECKED_ROWS = 512
_LIGER_CHUNKS = (4, 8, 16, 32)  # its default of 1 is the slowest by far


def _heads(side: str) -> Iterator[tuple[dict[str, Any], Head]]:
    """Each setting of one side. Peers are imported only when asked for, as some need a GPU or an install."""
    if side == "ours":
        yield {}, token_logprobs
    elif side in ("eager", "compiled"):
        yield {}, _eager if side == "eager" else torch.compile(_eager, dynamic=False)
    elif side == "trl":
        from trl.kernels import ChunkedLogProbFunction
        from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

        yield {}, lambda h, w, t: ChunkedLogProbFunction.apply(h, w, None, t, 1.0, chunk, None, 1.0, ("log_probs",))[0]
    elif side == "liger":
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as liger

        for size in _LIGER_CHUNKS:
            yield {"chunk_mem_const": size}, _negated(partial(liger, reduction="none", chunk_mem_const=size))
    else:
        from cut_cross_entropy import linear_cross_entropy

        yield {}, _negated(partial(linear_cross_entropy, reduction="none", filter_eps=None))


def _eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


def _negated(cross_entropy: Head) -> Head:
    return lambda hidden, weight, targets: -cross_entropy(hidden, weight, targets)


def _inputs(weight: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """As in a tuned model, rows range from wrong to very sure of their target."""
    generator = torch.Generator(device.DEVICE).manual_seed(0)
    targets = torch.randint(len(weight), (rows,), generator=generator, device=device.DEVICE)
    sureness = 22 * torch.rand(rows, 1, generator=generator, device=device.DEVICE) - 2
    hidden = seeded_normal("hidden", (rows, weight.shape[1]), weight.dtype, std=2) + sureness * weight.detach()[targets]
    return hidden.to(weight.dtype).requires_grad_(), weight, targets


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    upstream = torch.linspace(-1, 1, len(output), device=output.device, dtype=output.dtype)
    return torch.autograd.grad(output, [tensor for tensor in inputs if tensor.requires_grad], upstream)


def _errors(head: Head, weight: Tensor) -> dict[str, float]:
    """Against full fp32 logits."""
    hidden, _, targets = inputs = _inputs(weight, _CHECKED_ROWS)
    exact = [tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in (hidden, weight)]
    found, wanted = head(*inputs), full_logits(exact[0], exact[1], targets)
    pairs = zip(_gradients(found, inputs), _gradients(wanted, exact), strict=True)
    return {
        "error": device.relative_error(found, wanted),
        "gradient_error": max(device.relative_error(*p) for p in pairs),
    }


def _measure(row: Result, forward: Callable[[], Tensor], hidden: Tensor, weight: Tensor, repeats: int) -> None:
    row.seconds = device.time_calls(lambda: _gradients(forward(), (hidden, weight)), repeats)
    with_inputs = device.reset_peak()
    output = forward()
    forward_peak, with_saved = device.peak(), device.reset_peak()
    gradients = _gradients(output, (hidden, weight))
    accumulated = sum(gradient.nbytes + 4 * gradient.numel() for gradient in gradients)
    row.values |= {
        "rows": len(hidden),
        "peak_bytes": max(forward_peak, device.peak()) - with_inputs,
        "saved_bytes": with_saved - with_inputs,
        "scratch_bytes": max(forward_peak - with_saved, device.peak() - with_saved - accumulated),
    }


def _pairs_forward(side: str, head: Head, weight: Tensor, workload: str) -> tuple[Callable[[], Tensor], Tensor]:
    """A step of real pairs: ours scores each distinct edge once, and a peer every token of every answer."""
    examples = make_examples(WORKLOADS[workload], len(weight), WORKLOADS[workload].examples)
    batch = build_micro_batch(examples, ObjectiveConfig())
    if side != "ours":
        inputs = _inputs(weight, int(batch.lengths.sum()))
        return partial(head, *inputs), inputs[0]
    inputs = _inputs(weight, len(batch.edges.targets))
    arrays = batch.edges.rows, batch.edges.offsets, batch.role_weights, batch.gate_weights
    edges, offsets, role_weights, gate_weights = (torch.from_numpy(array).to(device.DEVICE) for array in arrays)

    def forward() -> Tensor:
        scores = score_answers(*inputs, edges, offsets, role_weights, gate_weights, ObjectiveConfig().threshold)
        return scores.weighted + scores.gated

    return forward, inputs[0]


def heads(
    recorder: Recorder,
    sides: Sequence[str],
    models: Sequence[str],
    rows: int,
    workload: str | None = None,
    scratch_rows: Sequence[int] = (),
) -> None:
    for model in models:
        shape = MODELS[model]
        weight = seeded_normal("head", (shape.vocabulary, shape.hidden), recorder.dtype, std=shape.hidden**-0.5)
        for trainable in (False, True):
            weight.requires_grad_(trainable)
            for side, setting, head in [(name, *found) for name in sides for found in _heads(name)]:
                named = {"side": side, "model": model, "trainable": trainable, **setting}
                for count in [rows, *(scratch_rows if side == "ours" else ())]:
                    with recorder.measuring("head", **named, batch=count) as row:
                        if count == rows and side != "compiled":  # another shape would be compiled again
                            row.values = _errors(head, weight)
                        inputs = _inputs(weight, count)
                        _measure(row, partial(head, *inputs), inputs[0], weight, 7 if count == rows else 1)
                if workload:
                    with recorder.measuring("head", **named, batch=workload) as row:
                        _measure(row, *_pairs_forward(side, head, weight, workload), weight, 7)
