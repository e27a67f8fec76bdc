import pytest
import torch
from torch.nn.functional import rms_norm

from pvminer_kernels.norm import rms_normalize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 70, 24), (1, 9, 3, 8), (1, 0, 8)])
def test_it_matches_float64(device, short_runs, dtype, shape):
    hidden = (5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(device, dtype).requires_grad_()
    exact, upstream = hidden.detach().double().requires_grad_(), hidden.detach().flip(-1)
    found, wanted = rms_normalize(hidden, 0.1), rms_norm(exact, shape[-1:], eps=0.1)
    found.backward(upstream)
    wanted.backward(upstream.double())
    torch.testing.assert_close(found, wanted.to(dtype))
    torch.testing.assert_close(hidden.grad, exact.grad.to(dtype))
