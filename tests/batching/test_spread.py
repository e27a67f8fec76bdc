"""Spreading a step over ranks and micro-batches, against sets of prefixes."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.spread import Spreader
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.planning.workloads import WORKLOADS, Workload, make_examples

DPO = ObjectiveConfig(name="dpo")


def passes(spread, rank):
    return [build_micro_batch(group, DPO, part=part).edges for group, part in spread.of_rank(rank)]


def prefixes(edges, nodes):
    tree = edges.tree
    return [tuple(tree.tokens[: node + 1][tree.subtree_end[: node + 1] > node].tolist()) for node in nodes]


@pytest.mark.parametrize("workload", ["pv-miner", "chat"])
@pytest.mark.parametrize(("ranks", "budget"), [(1, 1), (1, 5000), (3, 4500), (2, 10**6), (20, 5000)])
@pytest.mark.parametrize("shared", [False, True])
def test_every_example_runs_once_within_the_budget(workload, ranks, budget, shared):
    examples = make_examples(WORKLOADS[workload], 1000, 17)
    spreader = Spreader(examples, ranks)
    spread = spreader.sharing(budget, ranks) if shared else spreader.apart(budget)
    assert {len(groups) for groups in spread.groups} == {ranks}
    assert Counter(example for groups in spread.groups for group in groups for example in group) == Counter(examples)
    for rank in range(ranks):
        sizes = [len(edges.nodes) for edges in passes(spread, rank)]
        held = sizes[0] * spread.held
        assert all(
            len(groups[rank]) <= 1 or held + size <= budget for groups, size in zip(spread.groups, sizes, strict=True)
        )


@pytest.mark.parametrize("seed", range(24))
def test_a_team_computes_each_prefix_of_the_step_once(seed):
    """Under up to three instructions of any length, with more or fewer examples than ranks."""
    random = np.random.default_rng(seed)
    ranks, budget = random.choice([1, 2, 3, 4, 8]), random.choice([1, 60, 150, 10**6])
    kinds = [
        Workload(random.choice([0, 1, 3, 50]), 4, 1, triples=False, answer=6) for _ in range(random.integers(1, 4))
    ]
    examples = [
        one for at, kind in enumerate(kinds) for one in make_examples(kind, 999, random.integers(1, 5), seed + at)
    ]
    if seed % 2:  # as where the data has no one instruction
        examples = [replace(one, instruction=one.prompt[:0], rest=one.prompt) for one in examples]
    spread = Spreader(examples, ranks).sharing(budget, ranks)
    sequences = [(*one.prompt.tolist(), *ids.tolist()) for one in examples for ids, _ in one.answers]
    wanted = {sequence[:end] for sequence in sequences for end in range(1, len(sequence))}
    every = [edges for rank in range(ranks) for edges in passes(spread, rank)]
    computed = Counter(prefix for edges in every for prefix in prefixes(edges, edges.nodes))
    fillers = sum(len(edges.nodes) == 1 and not len(edges.targets) for edges in every)
    assert wanted <= computed.keys() and computed.total() <= len(wanted) + fillers
    if spread.sharing:
        first = [passes(spread, rank)[0] for rank in range(ranks)]
        sent = {
            rank * edges.part.width + place: prefix
            for rank, edges in enumerate(first)
            for place, prefix in enumerate(prefixes(edges, edges.shared[edges.part.own]))
        }
        assert all([sent[at] for at in edges.part.order] == prefixes(edges, edges.shared) for edges in every)


def test_slices_even_out_the_ranks_tokens_and_their_attention():
    spread = Spreader(make_examples(WORKLOADS["pv-miner"], 1000, 8), 8).sharing(10**6, 8)
    [own] = zip(*(passes(spread, rank) for rank in range(8)), strict=True)
    tokens, messages = [len(edges.nodes) for edges in own], [len(edges.nodes) - len(edges.part.own) for edges in own]
    assert max(tokens) < 1.05 * np.mean(tokens) and max(messages) > 1.2 * np.mean(messages)
    assert [edges.part.own.mean() for edges in own] == pytest.approx([1650] * 8, rel=0.01)


def test_each_node_gets_long_and_short_examples_and_the_whole_instruction():
    spread = Spreader(make_examples(WORKLOADS["pv-miner"], 1000, 4), 8).sharing(10**6, 4)
    assert [sum(map(len, spread.groups[0][at : at + 4])) for at in (0, 4)] == [2, 2]
    assert spread.sharing.slices.sum(1).tolist() == [3300, 3300]


def test_ranks_get_one_even_micro_batch_where_it_fits():
    spread = Spreader(make_examples(WORKLOADS["chat"], 1000, 64), 4).apart(10**6)
    loads = [len(edges.nodes) for rank in range(4) for edges in passes(spread, rank)]
    assert len(loads) == 4 and max(loads) < 1.03 * min(loads)
