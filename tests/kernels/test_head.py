import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pvminer_kernels import score_answers, token_logprobs
from pvminer_kernels.head import chunked, sweep
from tests.support.marks import slow

pytestmark = pytest.mark.parametrize("backend", ["triton", "torch"])


def inputs(device, rows, width, vocabulary, dtype=torch.float32, spread=1.0):
    torch.manual_seed(rows + vocabulary)
    hidden = (torch.randn(rows, width) * spread).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocabulary, width) / width**0.5).to(device, dtype).requires_grad_()
    targets = torch.randint(vocabulary, (rows,), device=device)
    targets[0], targets[-1] = 0, vocabulary - 1
    return hidden, weight, targets


def in_float64(hidden, weight, targets, cap=None):
    leaves = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    logits = leaves[0] @ leaves[1].T
    return -torch.nn.functional.cross_entropy(
        cap * (logits / cap).tanh() if cap else logits, targets, reduction="none"
    ), leaves


def assert_matches_float64(hidden, weight, targets, backend, tolerance, cap=None):
    upstream = torch.randn(len(hidden), device=hidden.device)
    upstream[0] = 0
    found = token_logprobs(hidden, weight, targets, backend, cap)
    wanted, leaves = in_float64(hidden, weight, targets, cap)
    assert found.dtype == torch.float32
    gradients = torch.autograd.grad(found, [hidden, weight], upstream)
    exact = torch.autograd.grad(wanted, leaves, upstream.double())
    for ours, theirs in zip((found, *gradients), (wanted, *exact), strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max() + 1e-12


@pytest.mark.parametrize(
    ("rows", "width", "vocabulary"),
    [(1, 1, 1), (3, 7, 2), (5, 33, 127), (129, 64, 128), (4, 65, 129), (130, 24, 300), (2, 1100, 40)],
)
def test_odd_shapes(device, backend, rows, width, vocabulary):
    assert_matches_float64(*inputs(device, rows, width, vocabulary), backend, 1e-5)


@pytest.mark.parametrize("vocabulary", [32_003, *map(slow, (50_257, 128_256, 151_936))])
def test_first_and_last_id_of_real_vocabularies(device, backend, vocabulary):
    hidden, weight, targets = inputs(device, 2, 8, vocabulary)
    wanted, leaves = in_float64(hidden, weight, targets)
    found = token_logprobs(hidden, weight.detach(), targets, backend)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-6, atol=0)
    (exact,), (gradient,) = torch.autograd.grad(wanted.sum(), leaves[0]), torch.autograd.grad(found.sum(), hidden)
    torch.testing.assert_close(gradient.double(), exact, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("dtype", "spread", "tolerance"), [
    (torch.float32, 1, 1e-5), (torch.float32, 60, 1e-4), (torch.float16, 1, 3e-3), (torch.float16, 4, 1e-2),
])  # fmt: skip
def test_many_chunks_and_logits_far_apart(device, backend, monkeypatch, dtype, spread, tolerance):
    monkeypatch.setattr(sweep, "MAX_ROWS", 128)
    monkeypatch.setattr(sweep, "HEAD_SCRATCH", 128 * 256 * dtype.itemsize)
    monkeypatch.setattr(chunked, "SCRATCH_LOGITS", 50 * 700)
    assert_matches_float64(*inputs(device, 140, 24, 700, dtype, spread), backend, tolerance)


def test_confident_tokens_keep_their_gradient(device, backend):
    _, weight, targets = inputs(device, 6, 64, 200)
    hidden = (28 * weight[targets] / weight[targets].square().sum(1, keepdim=True)).detach().requires_grad_()
    wanted, leaves = in_float64(hidden, weight, targets)
    assert wanted.min() > -1e-5
    found = token_logprobs(hidden, weight, targets, backend)
    (exact,), (gradient,) = torch.autograd.grad(wanted.sum(), leaves[0]), torch.autograd.grad(found.sum(), hidden)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-4, atol=0)
    assert ((gradient - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-4


def test_answer_sums_over_shared_rows(device, backend):
    hidden, weight, targets = inputs(device, 40, 16, 5, spread=2)
    bounds = [2, 9, 9, 10, 310]
    edges = torch.randint(40, (315,), device=device)
    roles, gates = torch.rand(2, 315, device=device) * (torch.rand(2, 315, device=device) > 0.3)
    offsets = torch.tensor(bounds, device=device)
    scores = torch.stack(score_answers(hidden, weight, targets, edges, offsets, roles, gates, 0.3, backend))

    logprobs, leaves = in_float64(hidden, weight, targets)
    wanted = torch.zeros(5, 4, dtype=torch.float64, device=device)
    for answer in range(4):
        for place in range(bounds[answer], bounds[answer + 1]):
            logprob = logprobs[edges[place]]
            gate = gates[place] * (logprob.item() < math.log(0.3))
            wanted[:, answer] += torch.stack([roles[place] * logprob, -gate * logprob, gate, logprob, gate > 0])
    assert 0 < wanted[2, 3] < gates[10:310].sum()
    torch.testing.assert_close(scores.double(), wanted, rtol=1e-5, atol=1e-6)
    upstream = torch.randn(5, 4, device=device)
    gradients = torch.autograd.grad(scores, [hidden, weight], upstream)
    for ours, theirs in zip(gradients, torch.autograd.grad(wanted, leaves, upstream.double()), strict=True):
        assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()


def test_a_small_change_survives_in_a_long_answer(device, backend):
    hidden, weight, targets = inputs(device, 3, 16, 50, torch.float16)
    offsets, ones = torch.tensor([0, 2000, 4000], device=device), torch.ones(4000, device=device)
    logprob = token_logprobs(hidden, weight, targets, backend)[1].item()
    weights = ones.clone()
    weights[-1] += 0.01 / logprob
    sums = score_answers(hidden, weight, targets, ones.long(), offsets, weights, ones, 0.5, backend).weighted
    assert (sums[1] - sums[0]).item() == pytest.approx(0.01, abs=2e-3)


def test_no_rows(device, backend):
    _, weight, targets = inputs(device, 1, 8, 9)
    token_logprobs(weight[:0], weight, targets[:0], backend).sum().backward()
    assert not weight.grad.any()


def test_bad_arguments_are_named(device, backend):
    hidden, weight, targets = inputs(device, 3, 8, 9)
    with pytest.raises(ValueError, match=r"\[N, H\]"):
        token_logprobs(hidden, weight.T, targets, backend)
    if device.type == "cpu":  # on a GPU the same check ends the process
        with pytest.raises(RuntimeError, match="row of weight"):
            token_logprobs(hidden, weight, targets - 100, backend)


def test_backward_of_a_frozen_head_has_no_vocabulary_product(device, backend):
    hidden, weight, targets = inputs(device, 8, 16, 300)
    total = token_logprobs(hidden, weight.detach(), targets, backend).sum()
    with FlopCounterMode(display=False) as counter:
        total.backward()
    assert counter.get_total_flops() == 0
    assert hidden.grad.any()


@pytest.mark.parametrize(("cap", "spread"), [(2, 1), (30, 20), (3, 200)])
def test_a_soft_cap(device, backend, cap, spread):
    assert_matches_float64(*inputs(device, 9, 24, 300, spread=spread), backend, 1e-4 if spread > 100 else 1e-5, cap)
