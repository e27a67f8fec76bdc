"""Compile the candidate attention kernels for an H100, and print what each one uses."""

import json
from types import SimpleNamespace

import torch

from benchmarks.cases.candidates import attention
from pvminer_fast.models.named import MODELS
from pvminer_kernels.probe import branching_tree
from tests.kernels.compile_ahead import compile_launch, recording, resources

if __name__ == "__main__":

    def empty(*size):
        return torch.empty(size, dtype=torch.bfloat16, device="meta", requires_grad=True)

    probe = SimpleNamespace(device=torch.device("meta"), normal=empty)
    inputs, ways = attention.ways(probe, MODELS["qwen2.5-1.5b"], branching_tree(3300, [400, 500]))
    with recording(90) as launches:
        for way in ways.values():
            way(*inputs)[0].backward(torch.empty_like(inputs[0]))
    for launch in (launch for launch in launches if launch[0].__name__ in ("tma_forward", "one_backward")):
        build = compile_launch(*launch, 90)
        print(json.dumps(resources(build) | {"tma": "cp.async.bulk.tensor" in build.asm["ptx"]}))
