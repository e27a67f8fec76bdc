import pytest
import torch

from pvminer_kernels import lora_projections
from pvminer_kernels.lora import reference, swiglu
from pvminer_kernels.probe import Probe, compare


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("inner", "rank", "tokens"), [(1, 1, 1), (72, 3, 70), (128, 16, 129), (65, 20, 5), (40, 65, 9)]
)
def test_mlp_matches_float64(device, monkeypatch, short_runs, backend, inner, rank, tokens):
    monkeypatch.setattr(swiglu, "BACKWARD_ROWS", 64)
    assert Probe(device, torch.float32, backend).mlp(inner, rank, 24, tokens).error < 1e-5


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_mlp_with_gelu(device, backend):
    assert Probe(device, torch.float32, backend).mlp(72, 3, 24, activation="gelu_pytorch_tanh").error < 1e-5


def test_mlp_in_fp16(device):
    assert Probe(device, torch.float16).mlp(100, 16).passed


def test_projections_match_float64(device):
    probe = Probe(device, torch.float32)
    frozen = [probe.normal(*shape, trainable=False) for shape in [(9, 12), (5, 12), (9,)]]
    inputs = [probe.normal(1, 7, 12), *frozen, probe.normal(6, 12), probe.normal(9, 3), probe.normal(5, 3)]

    def unpacked(function):
        return lambda x, first, second, bias, a, *bs: function(x, [first, second], [bias, None], a, bs)

    assert compare(unpacked(lora_projections), unpacked(reference.lora_projections), inputs).error < 1e-5


def test_the_probe_notices_a_wrong_gradient_and_a_nan(device):
    values = Probe(device, torch.float32).normal(50)
    assert compare(torch.sin, torch.sin, [values]).passed
    assert not compare(lambda x: x.sin() + 0.001 * (x - x.detach()), torch.sin, [values]).passed
    assert not compare(lambda x: x.sin() * torch.nan, torch.sin, [values]).passed
