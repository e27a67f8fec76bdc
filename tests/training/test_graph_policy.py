"""When sizes are recorded, replayed and given up, with stand-ins for what only a GPU has."""

import itertools
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from pvminer_fast.batching.edges import Side, build_edges
from pvminer_fast.batching.hidden import TreeArrays, TreePass
from pvminer_fast.models.graphs import GraphPool
from pvminer_fast.models.memory import Batch, MemoryModel
from pvminer_fast.models.named import MODELS
from pvminer_fast.training import graphs
from pvminer_kernels import TreeLayout, tree_attention
from tests.support import lockstep, pairs
from tests.support.graphs import fake_cuda, replaying

MEMORY = MemoryModel(MODELS["qwen2.5-1.5b"], 16)


@pytest.fixture
def cuda():
    with fake_cuda() as fake:
        yield fake


@pytest.fixture
def run(cuda, monkeypatch):
    """How a 24 GiB GPU would run a tree of so many tokens, if each recording took memory of its own."""

    def record(self, size, adapter):
        size.graphs.append("recorded")
        cuda.memory_reserved.return_value += MEMORY.activations(Batch.worst(size.tree.layout().count))

    monkeypatch.setattr(graphs.DecoderGraphs, "_record", record)
    monkeypatch.setattr(graphs._Replay, "apply", lambda *_: "replayed")
    decoder = graphs.DecoderGraphs(lambda *_: "padded", SimpleNamespace(memory_model=MEMORY, free_memory=24 * 2**30))
    return lambda tokens: decoder(
        torch.zeros(1), build_edges([Side(np.arange(1), np.arange(tokens), np.arange(tokens))])
    )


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
    size = graphs._Size(None, 0)
    size.graphs = [mock.Mock(), mock.Mock()]
    size.adapter, size.hidden, size.upstream, size.gradient = torch.ones(4, 3)
    loss = graphs._Replay.apply(torch.ones(3, requires_grad=True), size).sum()
    loss.backward()
    size = weakref.ref(size)
    assert size() is None


def test_replayed_steps_have_the_exact_gradient(one_rank, tiny_qwen):
    long = [pairs.INSTRUCTION * 3]  # so that the last layer leaves tokens out
    settings = {"model": str(tiny_qwen), "instructions": long, "training": {"max_steps": 6, "examples_per_step": 1}}
    with replaying() as replays:
        result = lockstep.compare(settings)
    assert max(result["loss"], result["gradient"], result["validation"]) < 1e-4
    assert sum(len(size.tree.read) > 0 for size in replays) >= 2


def test_a_call_outside_the_graphs_is_made_at_its_place_in_each_replay(monkeypatch):
    happened, numbers = [], itertools.count()
    cuda = mock.MagicMock(CUDAGraph=lambda: mock.Mock(replay=partial(happened.append, next(numbers))))
    monkeypatch.setattr("pvminer_fast.models.graphs.torch", SimpleNamespace(cuda=cuda))
    pool, send = GraphPool(), partial(happened.append, "sent")
    recording, _ = pool.record(lambda: [pool.outside(send), pool.outside(send)])
    assert not happened
    recording.replay()
    pool.outside(send)
    assert happened == [0, "sent", 1, "sent", 2, "sent"]


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_overwritten_padded_layout_gives_the_new_trees_attention(device, backend):
    def arrays(length, fork):
        answers = np.arange(length), np.arange(150) % fork
        return TreeArrays.of(build_edges([Side(np.arange(1), ids, np.arange(len(ids))) for ids in answers]))

    first, second = arrays(90, 70), arrays(60, 40)
    tree, size = TreePass(first.padded(), device), len(second.tokens)
    query, key, value = torch.randn(3, tree.layout().count, 1, 16, device=device)
    tree_attention(query, key, value, tree.layout(), backend=backend)
    tree.overwrite(second.padded())
    exact = TreeLayout(torch.from_numpy(second.subtree_end), device)
    wanted = tree_attention(query[:size], key[:size], value[:size], exact, backend="torch")
    torch.testing.assert_close(tree_attention(query, key, value, tree.layout(), backend=backend)[:size], wanted)
