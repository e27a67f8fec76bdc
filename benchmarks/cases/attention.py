"""Attention alone, forward and backward: ours over one tree against PyTorch's over the separate sequences."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cases.models import seeded_normal
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.tree import build_tree
from pvminer_fast.planning.workloads import make_examples
from pvminer_kernels import TreeLayout, tree_attention

_DENSE_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION} | (
    {"cudnn": SDPBackend.CUDNN_ATTENTION} if device.ON_GPU else {}
)


def _dense(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Tensors are [sequences, tokens, heads, head size]. Padding is on the right, so no mask is needed."""
    with sdpa_kernel(backend):
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


def _time(attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[float]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    upstream = torch.randn_like(leaves[0])
    return device.time_calls(lambda: torch.autograd.grad(attend(*leaves), leaves, upstream), repeats=7)


def attention(recorder: Recorder, models: Sequence[str], workloads: Sequence[str]) -> None:
    for model, name in [(model, name) for model in models for name in workloads]:
        shape, workload = MODELS[model], WORKLOADS[name]
        sequences = [
            np.concatenate([example.prompt, answer.ids])
            for example in make_examples(workload, shape.vocabulary, workload.examples)
            for rejected in example.answers[1:]
            for answer in (example.answers[0], rejected)
        ]
        tree = build_tree(sequences)
        layout = TreeLayout(torch.from_numpy(tree.subtree_end), device.DEVICE)
        paths = [torch.from_numpy(path).to(device.DEVICE) for path in tree.paths]
        sizes = {"query": shape.heads, "key": shape.kv_heads, "value": shape.kv_heads}
        inputs = [
            seeded_normal(part, (layout.size, n, shape.head_size), recorder.dtype, 1) for part, n in sizes.items()
        ]
        separate = [tensor[pad_sequence(paths, batch_first=True)] for tensor in inputs]
        named = {"model": model, "workload": name}
        for kernel, backend in _DENSE_KERNELS.items():
            with recorder.measuring("attention", side="dense", kernel=kernel, **named) as row:
                row.seconds = _time(partial(_dense, backend), separate)
                row.values["attended"] = sum(len(path) * (len(path) + 1) // 2 for path in paths)
        with recorder.measuring(
            "attention", side="ours", kernel="triton" if device.ON_GPU else "torch", **named
        ) as row:
            ours = partial(tree_attention, layout=layout)
            dense = _dense(SDPBackend.FLASH_ATTENTION, *separate)
            wanted = torch.cat([rows[: len(path)] for rows, path in zip(dense, paths, strict=True)])
            row.values["error"] = device.relative_error(ours(*inputs)[torch.cat(paths)], wanted)
            row.seconds = _time(ours, inputs)
            row.values["attended"] = int(tree.positions.sum()) + layout.size
