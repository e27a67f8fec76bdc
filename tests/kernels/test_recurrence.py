"""The convolution and the gated delta rule on forests, against their definitions."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from pvminer_fast.batching.tree import build_tree
from pvminer_kernels import RecurrenceLayout, gated_delta, tree_convolution
from pvminer_kernels.probe import Probe, compare
from pvminer_kernels.recurrence import layout as layouts
from pvminer_kernels.recurrence import reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def forest(seed, count=150):
    """Runs of any length, which fork anywhere or start from one of three states."""
    random, parents = np.random.default_rng(seed), np.arange(count) - 1
    for start in np.flatnonzero(random.random(count) < [0.02, 0.1, 0.9][seed % 3]):
        parents[start] = random.integers(start) if start and random.random() < 0.7 else -random.integers(1, 4)
    return parents, random.choice(count, 5, replace=False)


def delta_inputs(probe, count, fading=1.0):
    query, key = (torch.nn.functional.normalize(probe.normal(count, 2, 8), dim=-1) for _ in range(2))
    return [
        query,
        key,
        probe.normal(count, 4, 6),
        -probe.normal(count, 4, scale=fading).abs(),
        probe.normal(count, 4).sigmoid(),
    ]


@pytest.mark.parametrize("size", layouts.CHUNK_SIZES)
@pytest.mark.parametrize("seed", range(3))
def test_outputs_states_and_gradients_of_the_rule(seed, size, monkeypatch):
    monkeypatch.setattr(layouts, "CHUNK_SIZES", [size])
    (parents, kept), probe = forest(seed), Probe(DEVICE, torch.float32)
    layout = RecurrenceLayout(parents, DEVICE, kept)

    def by_definition(*tensors):
        output, states = reference.gated_delta(*tensors[:5], parents.tolist(), tensors[5])
        return output, states[kept]

    inputs = [*delta_inputs(probe, len(parents), [0.05, 1, 4][seed]), probe.normal(3, 4, 8, 6)]
    assert compare(lambda *tensors: gated_delta(*tensors[:5], layout, tensors[5]), by_definition, inputs).passed


@pytest.mark.parametrize("seed", range(3))
def test_outputs_tails_and_gradients_of_the_convolution(seed):
    (parents, kept), probe = forest(seed), Probe(DEVICE, torch.float32)
    layout = RecurrenceLayout(parents, DEVICE, kept)

    def by_definition(inputs, weight, tails):
        output, after = reference.tree_convolution(inputs, weight, parents.tolist(), tails)
        return output, after[kept]

    inputs = [probe.normal(len(parents), 5), probe.normal(5, 4), probe.normal(3, 3, 5)]
    assert compare(lambda *tensors: tree_convolution(*tensors[:2], layout, tensors[2]), by_definition, inputs).passed


def test_each_path_of_a_tree_is_a_sequence_of_its_own_in_transformers():
    tree = build_tree([np.r_[np.zeros(shared, int), np.full(70, at)] for at, shared in enumerate([90, 64, 3, 0])])
    inputs = delta_inputs(Probe(DEVICE, torch.float32), len(tree.tokens), 0.1)
    output, _ = gated_delta(*inputs, RecurrenceLayout(layouts.tree_parents(tree.subtree_end), DEVICE))
    for path in tree.paths:
        query, key, *rest = (tensor[None, path] for tensor in inputs)
        every_head = partial(torch.repeat_interleave, repeats=2, dim=2)
        wanted, _ = torch_recurrent_gated_delta_rule(every_head(query) * 8**0.5, every_head(key), *rest, None, False)
        torch.testing.assert_close(output[path], wanted[0], rtol=1e-4, atol=1e-5)


def test_rows_that_decode_get_short_chunks_and_a_prompt_long_ones():
    assert RecurrenceLayout(-1 - np.arange(64)).tokens.shape == (64, 1)
    assert RecurrenceLayout(np.arange(3300) - 1).tokens.shape == (52, 64)
    with pytest.raises(ValueError, match="before"):
        RecurrenceLayout(np.array([-1, 1]))
