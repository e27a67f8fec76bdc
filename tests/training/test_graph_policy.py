"""When sizes are recorded, replayed and given up, with stand-ins for what only a GPU has."""

import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from pvminer_fast.batching.tree import build_tree
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.shapes import MODELS
from pvminer_fast.training import graphs
from pvminer_fast.training.job_setup import Setup
from pvminer_kernels import TreeLayout, tree_attention
from tests.support import lockstep

MEMORY = MemoryModel(MODELS["qwen2.5-1.5b"], 16)


@pytest.fixture
def cuda(monkeypatch):
    fake = mock.MagicMock(**{"mem_get_info.return_value": [2**40], "memory_reserved.return_value": 0})
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(graphs, "GraphPool", mock.Mock())
    return fake


@pytest.fixture
def run(cuda, monkeypatch):
    """How a 24 GiB GPU would run a tree of so many tokens, if each recording took memory of its own."""

    def record(self, size, adapter):
        size.graphs.append("recorded")
        cuda.memory_reserved.return_value += MEMORY.activations(size.layout.size)

    monkeypatch.setattr(graphs.DecoderGraphs, "_record", record)
    monkeypatch.setattr(graphs._Replay, "apply", lambda *_: "replayed")
    decoder = graphs.DecoderGraphs(lambda *_: "padded", SimpleNamespace(memory_model=MEMORY, free_memory=24 * 2**30))
    return lambda tokens: decoder(torch.zeros(1), build_tree([np.arange(tokens)]))


def test_graphs_never_take_memory_that_a_micro_batch_needs(run):
    assert [run(tokens) for tokens in (3000, 3010, 2990)] == ["padded", "replayed", "replayed"]
    assert [run(4500), run(4500), run(3000)] == [None, None, "replayed"]  # no room to record another size
    assert [run(10_000), run(3000), run(3000)] == [None, None, None]


@pytest.mark.parametrize(("validated", "afterwards"), [(3000, "replayed"), (30_000, "replayed"), (90_000, None)])
def test_validation_is_never_replayed_and_gets_the_memory_that_it_needs(run, validated, afterwards):
    assert [run(3000), run(3000)] == ["padded", "replayed"]
    with torch.no_grad():
        assert run(validated) is None
    assert run(3000) == afterwards


def test_a_loss_keeps_no_graph_alive_after_its_backward():
    size = graphs._Size(torch.zeros(1), None)
    size.graphs = [mock.Mock(), mock.Mock()]
    size.adapter, size.hidden, size.upstream, size.gradient = torch.ones(4, 3)
    loss = graphs._Replay.apply(torch.ones(3, requires_grad=True), size).sum()
    loss.backward()
    size = weakref.ref(size)
    assert size() is None


def test_replayed_steps_have_the_exact_gradient(one_rank, tiny_qwen, cuda, monkeypatch):
    """The stand-in for a graph runs the decoder again, on the tensors that a real one would have recorded."""
    replays = []

    def record(self, size, adapter):
        size.adapter, size.upstream = torch.empty_like(adapter), adapter.new_empty(size.layout.size, 32)

        @torch.enable_grad()
        def forward():
            replays.append(size)
            size.leaf = size.adapter.detach().requires_grad_()
            size.hidden = self._decoder(size.leaf, size.inputs, size.layout)

        def backward():
            (size.gradient,) = torch.autograd.grad(size.hidden, size.leaf, size.upstream)

        size.graphs += [SimpleNamespace(replay=forward), SimpleNamespace(replay=backward)]

    monkeypatch.setattr(graphs.DecoderGraphs, "_record", record)
    monkeypatch.setattr(Setup, "uses_graphs", True)
    result = lockstep.compare({"model": str(tiny_qwen), "training": {"max_steps": 6, "examples_per_step": 1}})
    assert max(result["loss"], result["gradient"], result["validation"]) < 1e-4
    assert len(replays) >= 2


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_overwritten_padded_layout_gives_the_new_trees_attention(device, backend):
    first, second = (build_tree([np.arange(length), np.arange(150) % fork]) for length, fork in ((90, 70), (60, 40)))
    (_, ends), (_, other_ends) = graphs.padded(first), graphs.padded(second)
    query, key, value = torch.randn(3, len(ends), 1, 16, device=device)
    layout, size = TreeLayout(ends, device), len(second.tokens)
    tree_attention(query, key, value, layout, backend=backend)
    layout.overwrite(other_ends)
    exact = TreeLayout(torch.from_numpy(second.subtree_end), device)
    wanted = tree_attention(query[:size], key[:size], value[:size], exact, backend="torch")
    torch.testing.assert_close(tree_attention(query, key, value, layout, backend=backend)[:size], wanted)
