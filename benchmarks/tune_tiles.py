"""Time each Triton kernel under several tile sizes, to choose those in `pvminer_kernels.tiles`. Needs a GPU.

python -m benchmarks.tune_tiles [KERNEL ...]
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.inference.schedule import pages_for
from pvminer_fast.models.named import MODELS
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning.workloads import WORKLOADS, make_examples
from pvminer_kernels import TreeLayout, lora_mlp, tiles, token_logprobs, tree_attention
from pvminer_kernels.paged import PagedLayout, Segment, paged_attention
from pvminer_kernels.probe import Probe
from pvminer_kernels.sizes import PAGE

# Rows, columns, warps and stages.
_QUERY_TILES = "128,64,8,3 128,64,8,2 128,128,8,2 128,128,8,3 64,64,4,3 64,64,4,2 128,32,8,3 64,32,4,3 64,32,4,2"
CANDIDATES = {
    "head": "128,128,4,3 128,128,8,3 128,256,8,3 128,256,8,4 256,128,8,3 256,128,8,4 128,128,4,2 64,256,4,2",
    "attention": _QUERY_TILES,
    "attention_queries": _QUERY_TILES,
    "attention_keys": "32,128,8,3 64,128,8,2 64,128,8,3 32,64,4,3 32,64,4,2 64,64,4,2 16,128,8,3 16,64,4,3 64,64,8,2",
    "paged_attention": "64,64,4,3 64,64,4,2 128,64,8,3 128,64,8,2 128,64,4,2 128,64,4,3 64,32,4,3 32,64,4,2 16,64,4,2",
    "swiglu": "64,64,4,1 64,128,4,1 64,128,8,1 128,64,8,1 32,128,4,1 16,256,4,1 32,256,8,1 64,64,8,1",
    "swiglu_backward": "32,64,4,3 32,64,4,1 32,64,4,2 16,64,4,3 16,64,4,4 32,128,8,3 16,128,8,3 16,128,4,3 64,64,4,2",
}
_NAMES = {"head": ("exponentials", "logit_gradients")}  # in a profile, where they differ from the tiles' name
_CASES = (("qwen2.5-1.5b", "pv-miner"), ("qwen2.5-1.5b", "chat"), ("llama-3.1-8b", "pv-miner"))


def _decoding_pass(shape: ModelShape, probe: Probe, instruction: int) -> Callable[[], object]:
    """256 rows that each feed 8 tokens after 120 of their own."""
    rows, fed, own, shared = 256, 8, 128, pages_for(instruction)
    starts = range(shared, shared + rows * pages_for(own), pages_for(own))
    leaves = [
        Segment(at * fed, (at + 1) * fed, instruction, own, range(page, page + starts.step))
        for at, page in enumerate(starts)
    ]
    trunk = [[Segment(0, rows * fed, 0, instruction, range(shared))]] if instruction else []
    layout = PagedLayout([*trunk, leaves], np.tile(np.arange(own - fed, own) + instruction, rows))
    query = probe.normal(rows * fed, shape.heads, shape.head_size, trainable=False)
    key, value = probe.normal(2, shape.kv_heads, starts.stop * PAGE, shape.head_size, trainable=False)
    return lambda: paged_attention(query, key, value, layout)


@cache
def _forward_and_backward(family: str, model: str, workload: str) -> Callable[[], object]:
    shape, probe = MODELS[model], Probe(torch.device("cuda"), torch.bfloat16)
    if family == "paged":
        return _decoding_pass(shape, probe, WORKLOADS[workload].instruction)
    examples = make_examples(WORKLOADS[workload], shape.vocabulary, WORKLOADS[workload].examples)
    edges = build_micro_batch(examples, ObjectiveConfig(name=WORKLOADS[workload].objective)).edges  # type: ignore[arg-type]
    tokens = len(edges.nodes)
    if family == "head":
        targets = torch.from_numpy(edges.targets).cuda()
        hidden, weight = (
            probe.normal(len(targets), shape.hidden),
            probe.normal(shape.vocabulary, shape.hidden, scale=0.02),
        )
        return lambda: torch.autograd.grad(token_logprobs(hidden, weight, targets).sum(), [hidden, weight])
    if family == "attention":
        layout = TreeLayout(torch.from_numpy(edges.tree.subtree_end), "cuda")
        q, k, v = (
            probe.normal(tokens, heads, shape.head_size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        return lambda: torch.autograd.grad(tree_attention(q, k, v, layout), [q, k, v], q)
    sizes = [shape.projections[0, name] for name in shape.family.mlp_in + shape.family.mlp_out]
    weights = [probe.normal(outputs, inputs, scale=0.02, trainable=False) for inputs, outputs in sizes]
    bs = [probe.normal(outputs, 16, scale=0.02) for _, outputs in sizes]
    inputs, a_in, a_out = (
        probe.normal(tokens, shape.hidden),
        probe.normal(32, shape.hidden),
        probe.normal(16, shape.mlp),
    )
    return lambda: torch.autograd.grad(lora_mlp(inputs, weights, a_in, a_out, bs), inputs, inputs)


def microseconds(kernel: str, candidate: str, repeats: int = 0) -> str:
    """The kernel's own time in each case. With no repeats it is only compiled, into Triton's cache on disk."""
    table = tiles.HOPPER if torch.cuda.get_device_capability()[0] == 9 else tiles.PORTABLE
    found = []
    with mock.patch.dict(table, {kernel: tiles.Tiles(*map(int, candidate.split(",")))}):
        for case in _CASES if repeats else _CASES[::2]:
            run = _forward_and_backward(kernel.partition("_")[0], *case)
            try:
                run()
            except Exception as error:
                return type(error).__name__
            if repeats:
                with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                    for _ in range(repeats):
                        run()
                times = {event.key: event.device_time_total for event in profiler.key_averages()}
                found += [f"{times[name] / repeats:9.0f}" for name in _NAMES.get(kernel, [kernel])]
    if not repeats:
        _forward_and_backward.cache_clear()
        torch.cuda.empty_cache()
    return "".join(found)


if __name__ == "__main__":
    trials = [(kernel, candidate) for kernel in sys.argv[1:] or CANDIDATES for candidate in CANDIDATES[kernel].split()]
    with multiprocessing.get_context("spawn").Pool(min(12, os.cpu_count() or 1)) as pool:
        pool.starmap(microseconds, trials, chunksize=1)
    print(f"Microseconds on {torch.cuda.get_device_name()} for", "; ".join(map(" ".join, _CASES)))
    for kernel, candidate in trials:
        print(f"{kernel:<18}{candidate:<13}{microseconds(kernel, candidate, repeats=4)}", flush=True)
