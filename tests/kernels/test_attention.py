import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pvminer_kernels import TreeLayout, attention, tree_attention
from pvminer_kernels.attention import trunk
from pvminer_kernels.probe import Probe, branching_tree
from pvminer_kernels.tiles import Tiles

TREES = {
    "one token": torch.tensor([1]),
    "a chain": branching_tree(131, []),
    "a trunk": branching_tree(270, [150, 1, 37, 90]),
    "a forest": branching_tree(0, [200, 3, 140]),
}


def random_tree(size, seed):
    """Parent links and `subtree_end`, from a random walk down and up a depth-first path."""
    generator, parents, ends, path = random.Random(seed), [], [size] * size, []
    for token in range(size):
        if generator.random() < 0.08:
            for _ in range(generator.randint(0, len(path))):
                ends[path.pop()] = token
        parents.append(path[-1] if path else None)
        path.append(token)
    return parents, torch.tensor(ends)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("tree", TREES)
def test_outputs_and_gradients_match_float64(device, backend, tree):
    if tree == "one token":
        query, key, value = torch.randn(3, 1, 2, 16, device=device)
        torch.testing.assert_close(
            tree_attention(query, key, value, TreeLayout(TREES[tree], device), 1, backend), value
        )
    else:
        assert Probe(device, torch.float32, backend).attention(4, 2, 16, TREES[tree]).error < 1e-5


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("heads", "size"), [(3, 24), (1, 256)])
def test_fp16_and_an_odd_or_wide_head(device, backend, heads, size):
    assert Probe(device, torch.float16, backend).attention(heads, 1, size, branching_tree(140, [40, 30])).passed


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("seed", range(3))
def test_each_token_attends_to_its_ancestors(device, backend, seed):
    parents, ends = random_tree(300, seed)
    torch.manual_seed(seed)
    query, key, value = torch.randn(3, 300, 1, 16, device=device)
    found = tree_attention(query, key, value, TreeLayout(ends, device), backend=backend)
    for token in range(300):
        line = [token]
        while parents[line[-1]] is not None:
            line.append(parents[line[-1]])
        wanted = (key[line, 0] @ query[token, 0] / 4).softmax(0) @ value[line, 0]
        torch.testing.assert_close(found[token, 0], wanted, rtol=1e-4, atol=1e-5)


SOME_QUERIES = {
    "two slices of the trunk, and the branches": np.r_[20:50, 200:240, 270:548],
    "slices alone": np.r_[0:40, 130:141],
    "one query": np.r_[500],
    "scattered": np.flatnonzero(np.random.default_rng(0).random(548) < 0.2),
}


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("queries", SOME_QUERIES)
def test_keys_without_queries(device, monkeypatch, backend, queries):
    monkeypatch.setattr(attention.blocks, "ATTENTION_RUN", 32)
    chosen = torch.from_numpy(SOME_QUERIES[queries])
    assert Probe(device, torch.float32, backend).attention(2, 1, 16, TREES["a trunk"], queries=chosen).error < 1e-5


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("window", "queries"), [(2, None), (70, None), (100, "scattered"), (200, "slices alone")])
def test_a_sliding_window_counts_depth(device, monkeypatch, backend, window, queries):
    monkeypatch.setattr(attention.blocks, "ATTENTION_RUN", 32)
    chosen = queries and torch.from_numpy(SOME_QUERIES[queries])
    ends = TREES["a trunk"] if queries else random_tree(200, 0)[1] if window == 2 else branching_tree(100, [90, 40])
    assert Probe(device, torch.float32, backend).attention(1, 1, 16, ends, queries=chosen, window=window).error < 1e-5


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("options", [{"sinks": True}, {"cap": 1.5}, {"sinks": True, "cap": 30, "window": 40}], ids=str)
def test_sinks_and_soft_caps_in_training_and_decoding(device, monkeypatch, backend, options):
    monkeypatch.setattr(attention.blocks, "ATTENTION_RUN", 32)
    probe, queries = Probe(device, torch.float32, backend), torch.from_numpy(np.r_[0:9, 50:130])
    assert probe.attention(4, 2, 16, branching_tree(70, [40, 20]), queries=queries, **options).error < 1e-5
    assert probe.paged_attention(4, 2, 16, **options).error < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_attends_to_a_long_trunk_without_a_mask(dtype):
    ends, queries = branching_tree(600, [150, 200]), torch.from_numpy(np.r_[0:20, 560:950])
    assert [block.unmasked for block in TreeLayout(ends, queries=queries).blocks(256, 2, dtype)] == [560, 600]
    assert Probe(torch.device("cpu"), dtype, "torch").attention(4, 2, 16, ends, queries=queries).passed


def test_tiles_outside_a_window_are_skipped():
    ends, tiles = branching_tree(3300, [440] * 8), Tiles(64, 64, 4, 2)
    full, sliding = (TreeLayout(ends, window=window) for window in (None, 512))
    assert sliding.visits(tiles)[:, :2].sum() < 0.25 * full.visits(tiles)[:, :2].sum()
    assert (sliding.seen_to - sliding.seen_from)[:2700].max() == 512


def flash_attn_stand_in():
    """flash-attn 4's two functions, with its layouts and its causal mask aligned to the last query."""

    def scores(q, k, softmax_scale, causal):
        result = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2)) * softmax_scale
        seen = torch.ones_like(result, dtype=torch.bool).tril(k.shape[1] - q.shape[1] if causal else k.shape[1])
        return result.masked_fill(~seen, -torch.inf)

    def mix(weights, v):
        return torch.einsum("bhij,bjhd->bihd", weights, v.repeat_interleave(weights.shape[1] // v.shape[2], 2))

    def forward(q, k, v, *, softmax_scale, causal, return_lse):
        logits = scores(q, k, softmax_scale, causal)
        return mix(logits.softmax(-1), v), logits.logsumexp(-1), None

    @torch.enable_grad()
    def backward(q, k, v, out, dout, lse, *, softmax_scale, causal):
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        weights = (scores(q, k, softmax_scale, causal) - lse.detach()[..., None]).exp()
        shares = mix(weights, v) - weights.sum(-1).transpose(1, 2)[..., None] * out.detach()
        return torch.autograd.grad(shares, [q, k, v], dout)

    return SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)


@pytest.mark.parametrize(("tree", "queries"), [
    (branching_tree(270, [150, 37]), None), (branching_tree(256, []), None),
    (branching_tree(270, [50, 37]), torch.from_numpy(np.r_[20:50, 200:357])),
    (branching_tree(270, [50]), torch.arange(290, 320)),
])  # fmt: skip
def test_a_trunk_kernel_merges_with_the_branches(device, monkeypatch, tree, queries):
    monkeypatch.setattr(attention, "SHORTEST_TRUNK", 128)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", flash_attn_stand_in())
    assert Probe(device, torch.float32).attention(2, 1, 16, tree, trunk.FLASH_ATTN, queries).error < 1e-5


def test_a_broken_tree_is_refused():
    with pytest.raises(ValueError, match="subtree_end"):
        TreeLayout(torch.tensor([2, 1]))
    with pytest.raises(ValueError, match="rising order"):
        TreeLayout(torch.tensor([2, 2]), queries=torch.tensor([1, 0]))
