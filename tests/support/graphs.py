"""Stand-ins for CUDA graphs. A replay runs the decoder again, on the tensors that a real one would have recorded."""

from contextlib import contextmanager
from operator import call
from types import SimpleNamespace
from unittest import mock

import torch

from pvminer_fast.training import graphs
from pvminer_fast.training.job_setup import Setup
from pvminer_kernels.probe import Outcome


@contextmanager
def fake_cuda():
    fake = mock.MagicMock(**{"mem_get_info.return_value": [2**40], "memory_reserved.return_value": 0})
    pool, passed = lambda: SimpleNamespace(outside=call), lambda: Outcome(0, 0)
    with mock.patch.multiple(
        graphs, torch=SimpleNamespace(**vars(torch) | {"cuda": fake}), GraphPool=pool, probe_pauses=passed
    ):
        yield fake


@contextmanager
def replaying(hidden=32):
    """Yields the list of replays."""
    replays = []

    def record(self, size, adapter):
        size.adapter, size.upstream = torch.empty_like(adapter), adapter.new_empty(size.tree.layout().count, hidden)

        @torch.enable_grad()
        def forward():
            replays.append(size)
            size.leaf = size.adapter.detach().requires_grad_()
            size.hidden = self._decode(size.leaf, size)

        def backward():
            (size.gradient,) = torch.autograd.grad(size.hidden, size.leaf, size.upstream)

        size.graphs += [SimpleNamespace(replay=forward), SimpleNamespace(replay=backward)]

    with (
        fake_cuda(),
        mock.patch.object(graphs.DecoderGraphs, "_record", record),
        mock.patch.object(Setup, "uses_graphs", True),
    ):
        yield replays
