import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from pvminer_fast.batching.edges import Side, build_edges
from pvminer_fast.batching.hidden import tree_hidden
from pvminer_fast.batching.tree import build_tree
from tests.support.plain import answer_logprobs

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)
# So few tokens make duplicates and prefixes common; 256 and 1 differ in their order as bytes.
sequences = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6)


def seen_by(tree, node):
    return tuple(tree.tokens[j] for j in range(node + 1) if node < tree.subtree_end[j])


@quick
@given(st.lists(sequences, min_size=1, max_size=8))
def test_each_distinct_prefix_is_one_node_that_sees_exactly_that_prefix(source):
    tree = build_tree([np.array(sequence) for sequence in source])
    assert len(tree.tokens) == len({tuple(each[: end + 1]) for each in source for end in range(len(each))})
    for sequence, path in zip(source, tree.paths, strict=True):
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        assert [seen_by(tree, node) for node in path] == [tuple(sequence[: end + 1]) for end in range(len(sequence))]


@quick
@given(st.lists(st.tuples(sequences, sequences, st.sets(st.integers(0, 5))), max_size=6))
def test_each_scored_token_is_one_row_after_its_own_context(source):
    places = [sorted(place for place in scored if place < len(answer)) for _, answer, scored in source]
    edges = build_edges(
        [Side(np.array(p), np.array(a), np.array(own, int)) for (p, a, _), own in zip(source, places, strict=True)]
    )
    wanted = [[(*p, *a[: place + 1]) for place in own] for (p, a, _), own in zip(source, places, strict=True)]
    rows = [(*seen_by(edges.tree, parent), target) for parent, target in zip(edges.parents, edges.targets, strict=True)]
    assert len(rows) == len(set(rows)) == len({edge for side in wanted for edge in side})
    for index, side in enumerate(wanted):
        assert [rows[row] for row in edges.rows[edges.offsets[index] : edges.offsets[index + 1]]] == side


@pytest.fixture(scope="module")
def models(tiny_qwen):
    kinds = ("eager", "prefix_tree")
    return [AutoModelForCausalLM.from_pretrained(tiny_qwen, attn_implementation=kind) for kind in kinds]


@settings(quick, max_examples=40)
@given(st.lists(st.tuples(sequences, sequences), min_size=1, max_size=6))
@example([([0], [1, 1]), ([0], [1, 1]), ([0], [1]), ([0, 1], [1, 256]), ([256], [1])])
def test_any_sequences_have_the_same_log_probs_in_a_tree_as_alone(models, source):
    plain, shared = models
    sides = [Side(np.array(prompt), np.array(answer), np.arange(len(answer))) for prompt, answer in source]
    edges = build_edges(sides)
    with torch.no_grad():
        logprobs = shared.lm_head(tree_hidden(shared.model, edges, shared.device)).log_softmax(-1)
        alone = torch.cat([answer_logprobs(plain, side.prompt, side.answer) for side in sides])
    torch.testing.assert_close(logprobs[edges.rows, edges.targets[edges.rows]], alone, rtol=0, atol=1e-5)
