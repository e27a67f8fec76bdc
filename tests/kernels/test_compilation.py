"""Every kernel builds for real GPUs at real models' shapes, without one being here."""

import json
import subprocess
import sys

import pytest

from tests.support import launch
from tests.support.marks import slow

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
KERNELS = {
    "target_logits", "exponentials", "merge_tiles", "logit_gradients", "hidden_gradient", "answer_sums",
    "attention", "attention_queries", "attention_keys", "swiglu", "swiglu_backward", "paged_attention", "choose",
}  # fmt: skip


def compile_all(capability, dtype, models):
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", str(capability), dtype, *models]
    output = subprocess.check_output(command, env=launch.environment(TRITON_INTERPRET="0"), cwd=launch.ROOT)
    builds = [json.loads(line) for line in output.splitlines()]
    assert {(build["model"], build["kernel"]) for build in builds} == {(m, k) for m in models for k in KERNELS}
    assert [build for build in builds if build["shared"] > SHARED_MEMORY[capability] or build["spilled"]] == []
    return builds


# Each model takes half a minute, so each GPU gets one or two. `compile_ahead` takes any other.
@pytest.mark.parametrize(("capability", "models"), [
    (90, ["llama-3.1-8b"]),
    slow(80, ["qwen2.5-1.5b"]),
    slow(89, ["qwen3.5-9b"]),
    slow(90, ["gemma-4-31b"]),
    slow(100, ["phi-4"]),
])  # fmt: skip
def test_bf16_fits_without_spills_and_uses_tensor_cores(capability, models):
    builds = compile_all(capability, "bfloat16", models)
    assert [build for build in builds if build["has_dot"] != build["tensor_cores"]] == []


@pytest.mark.slow
def test_fp32_products_are_exact():
    assert not any(build["tf32"] for build in compile_all(90, "float32", ["qwen2.5-1.5b"]))
