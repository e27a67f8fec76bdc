"""Each kernel at real models' shapes. A probe passes when its error against fp32 is at most three times that of
plain PyTorch in the same precision."""

import pytest
import torch

from pvminer_fast.models import liger
from pvminer_fast.models.kernel_choice import flash_attn_check
from pvminer_fast.models.named import NAMED_MODELS
from pvminer_kernels import TreeLayout, lora_mlp, token_logprobs, tree_attention
from pvminer_kernels.attention.trunk import FLASH_ATTN
from pvminer_kernels.probe import Probe, branching_tree

CASES = [(name, torch.bfloat16) for name in NAMED_MODELS] + [
    ("qwen2.5-1.5b", torch.float16),
    ("qwen2.5-1.5b", torch.float32),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def case(request, device):
    return Probe(device, request.param[1]), NAMED_MODELS[request.param[0]]


def check(outcome, record_property):
    record_property("error_over_bound", outcome.error / outcome.bound)
    assert outcome.passed, outcome


@pytest.mark.parametrize("trainable", [False, True])
def test_head(case, trainable, record_property):
    probe, shape = case
    check(probe.head(shape.hidden, trainable, 1201, shape.vocabulary, shape.logit_cap), record_property)


@pytest.mark.parametrize("trunk", [0, 2300])
def test_attention(case, trunk, record_property):
    probe, shape = case
    tree, sinks = branching_tree(trunk, [410, 37, 1, 250]), shape.family.sinks
    for *heads, window in {layer.attention for layer in shape.stack} - {None}:
        check(probe.attention(*heads, tree, window=window, sinks=sinks), record_property)
        check(probe.paged_attention(*heads, window and 100, sinks), record_property)
        if flash_attn_check(probe, shape):
            check(probe.attention(*heads, tree, FLASH_ATTN), record_property)


def test_a_soft_cap_on_attention(device, record_property):
    probe = Probe(device, torch.bfloat16)
    check(probe.attention(16, 8, 256, branching_tree(2300, [410, 37]), cap=2), record_property)
    check(probe.paged_attention(16, 8, 256, cap=2), record_property)


def test_layers(case, record_property):
    probe, shape = case
    check(probe.mlp(shape.mlp, 16, shape.hidden, 1301, shape.family.activation), record_property)
    for run in liger.checks(probe, shape, trainable=True).values():
        check(run(), record_property)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_gpu(record_property):
    probe = Probe(torch.device("cuda", 1), torch.bfloat16)
    check(probe.head(1536, trainable=True), record_property)
    check(probe.attention(12, 2, 128, branching_tree(140, [70, 21])), record_property)
    check(probe.mlp(8960, 16), record_property)


@pytest.mark.parametrize("rank", [8, 32, 64])
def test_other_ranks(device, rank, record_property):
    check(Probe(device, torch.bfloat16).mlp(8960, rank, 1536, 700), record_property)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("rows", [500, 20_000])
def test_head_scratch_is_bounded(device, rows, trainable):
    probe = Probe(device, torch.bfloat16)
    hidden, weight = probe.normal(rows, 1536), probe.normal(151_936, 1536, scale=0.03, trainable=trainable)
    targets = torch.zeros(rows, dtype=torch.int64, device=device)
    token_logprobs(hidden[:8], weight, targets[:8]).sum().backward()  # cuBLAS takes its workspace once
    hidden.grad = weight.grad = None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    token_logprobs(hidden, weight, targets).sum().backward()
    saved_and_gradients = 3 * hidden.nbytes + trainable * weight.nbytes
    accumulator = trainable * (rows > 8192) * 2 * weight.nbytes // 9  # fp32, for one of at least nine chunks
    assert torch.cuda.max_memory_allocated() - before - saved_and_gradients - accumulator <= 256 * 2**20


def assert_last_rows_stand_alone(function, *inputs, rows=256):
    """The last rows of a call whose tensors pass 2^31 elements equal those of a call on these rows alone."""
    results = []
    for own in (inputs, [tensor[-rows:].detach().requires_grad_() for tensor in inputs]):
        output = function(*own)
        gradients = torch.autograd.grad(output, own, torch.ones_like(output))
        results.append([tensor[-rows:].detach().float() for tensor in (output, *gradients)])
        del output, gradients
    for large, small in zip(*results, strict=True):
        assert (large - small).norm() <= 2e-2 * small.norm()


@pytest.mark.parametrize("kernel", ["logits", "hidden", "attention", "mlp"])
def test_past_32_bit_offsets(device, kernel):
    if torch.cuda.mem_get_info()[1] < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    probe, rows = Probe(device, torch.bfloat16), 2**18 + 256
    if kernel in ("logits", "hidden"):
        rows, width, vocabulary = (15_000, 1536, 151_936) if kernel == "logits" else (rows, 8192, 300)
        weight = probe.normal(vocabulary, width, scale=width**-0.5, trainable=False)
        targets = torch.full([rows], vocabulary - 1, device=device)
        assert_last_rows_stand_alone(lambda x: token_logprobs(x, weight, targets[: len(x)]), probe.normal(rows, width))
    elif kernel == "attention":
        ends = (torch.arange(rows) // 256 + 1) * 256
        assert_last_rows_stand_alone(
            lambda q, k, v: tree_attention(q, k, v, TreeLayout(ends[: len(q)], device)),
            *(probe.normal(rows, heads, 128) for heads in (64, 8, 8)),
        )
    else:
        weights = [probe.normal(*size, scale=0.05, trainable=False) for size in [(28672, 64), (28672, 64), (64, 28672)]]
        a_in, a_out, *bs = (
            probe.normal(*size, scale=0.05) for size in [(32, 64), (16, 28672), *[(28672, 16)] * 2, (64, 16)]
        )
        assert_last_rows_stand_alone(lambda x: lora_mlp(x, weights, a_in, a_out, bs), probe.normal(76_000, 64))
