"""Compile every launch that training and decoding make, for a GPU that need not be here, and print what each one uses.

python -m tests.kernels.compile_ahead 90 bfloat16 llama-3.1-8b
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import pvminer_kernels as kernels
from pvminer_fast.models.named import NAMED_MODELS
from pvminer_kernels.probe import branching_tree, samples_of_messages


@contextmanager
def recording(capability):
    """Yields the list of the kernels that are called, with their arguments. None is run."""
    seen = []

    def record(kernel, *arguments, grid, warmup, **options):
        seen.append((kernel, arguments, options))

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch("pvminer_kernels.tiles.generation", lambda device: capability // 10),
        mock.patch("pvminer_kernels.head.sweep.generation", lambda device: capability // 10),
    ):
        yield seen


def launches(shape, dtype, capability, rank=16, tokens=6001):
    """The kernels and arguments of real calls, made on tensors without memory."""

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    with recording(capability) as seen:
        head = empty(tokens, shape.hidden), empty(shape.vocabulary, shape.hidden), empty(tokens, dtype=torch.int64)
        edges = empty(900, dtype=torch.int64), empty(9, dtype=torch.int64), empty(900), empty(900)
        kernels.score_answers(*head, *edges, 0.66, "triton", shape.logit_cap).weighted.sum().backward()
        with torch.no_grad():
            kernels.token_logprobs(*head, "triton", shape.logit_cap)
        for heads, key_heads, size, window in {layer.attention for layer in shape.stack} - {None}:
            layout = kernels.TreeLayout(branching_tree(tokens - 900, [400, 500]), "meta", window=window)
            options = {"backend": "triton", "sinks": empty(heads) if shape.family.sinks else None}
            options["cap"] = shape.own.get(shape.family.attention_cap)
            tensors = (empty(tokens, count, size) for count in (heads, key_heads, key_heads))
            kernels.tree_attention(*tensors, layout, **options).sum().backward()
            queries, stored = empty(109, heads, size), empty(key_heads, 2**20, size)
            kernels.paged_attention(queries, stored, stored, samples_of_messages(), window=window, **options)
        sizes = (shape.hidden, shape.mlp), (shape.hidden, shape.mlp), (shape.mlp, shape.hidden)
        weights, bs = [empty(out, width) for width, out in sizes], [empty(out, rank) for _, out in sizes]
        adapters = empty(2 * rank, shape.hidden), empty(rank, shape.mlp), bs
        kernels.lora_mlp(head[0], weights, *adapters, "triton", shape.family.activation).sum().backward()
        for extras in ((None, None), (empty(9, 4000, dtype=torch.int32), empty(9, dtype=torch.float32))):
            kernels.choose_tokens(empty(9, shape.vocabulary), *extras, backend="triton")
    return seen


def compile_launch(kernel, arguments, options, capability):
    """Specialised on the arguments' alignment as a real launch is; without that, false spills appear."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound, specialization, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **options
    )
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialization, rest)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, parsed.__dict__)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "has_dot": "tt.dot" in compiled.asm["ttir"],
        "tensor_cores": bool(re.search(r"wgmma\.mma|mma\.sync|tcgen05\.mma", compiled.asm["ptx"])),
        "tf32": "tf32" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    capability, dtype, models = int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3:]
    for model in models:
        builds = [compile_launch(*launch, capability) for launch in launches(NAMED_MODELS[model], dtype, capability)]
        for build in {build.hash: build for build in builds}.values():
            print(json.dumps({"model": model} | resources(build)), flush=True)
