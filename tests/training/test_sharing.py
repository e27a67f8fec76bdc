"""The instruction once a step, on four ranks: exact, and with the tokens of one tree."""

import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from pvminer_fast.config.schema import merge
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.training import ranks
from tests.support import forked, lockstep, pairs
from tests.support.graphs import replaying

CUT = {"examples_per_step": 5, "tokens_per_micro_batch": 1}  # five examples on four ranks, so most passes are fillers
SHARDED, ALL = {"shard_weights": True}, {"lora": None}
SCENARIOS = {
    "three ranks without an example in the second step": {},
    "two instructions": {"instructions": pairs.TWO_INSTRUCTIONS, "objective": {"name": "dpo"}},
    "no instruction but the template's": {"instructions": [""], "training": {"share_instruction": True}},
    "cut, sharded, recomputed": {"training": CUT | SHARDED | {"recompute": True, "max_steps": 3}},
    "cut, all weights, two instructions": ALL | {"instructions": pairs.TWO_INSTRUCTIONS, "training": CUT},
    "two nodes, cut, all weights, sharded": ALL | {"training": CUT | SHARDED},
    "two nodes, each a team": {"training": SHARDED},
    "replayed": {"training": {"examples_per_step": 5, "max_steps": 3}},
}


def each_node_a_team(arranger, spreader):
    yield spreader.sharing(10**6, arranger.per_node)


def run_scenarios(path, base, adapter):
    results = {}
    with ranks.process_group():
        for name, settings in SCENARIOS.items():
            short = {"model": str(base if "lora" in settings else adapter), "training": {"max_steps": 2}}
            with (
                mock.patch.dict(os.environ, LOCAL_SIZE="2" if "two nodes" in name else "4"),
                mock.patch.object(Arranger, "_candidates", each_node_a_team) if "a team" in name else nullcontext(),
                replaying() if name == "replayed" else nullcontext([]) as replays,
            ):
                results[name] = lockstep.compare(merge(short, settings)) | {"replays": [one.team for one in replays]}
        ranks.on_first(lambda: path.write_text(json.dumps(results)))
    sys.exit()


@pytest.fixture(scope="module")
def results(tiny_llama, sft_adapter, tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("starts ranks on the CPU")
    path = tmp_path_factory.mktemp("sharing") / "results.json"
    statuses, output = forked.run(ranks=4, prepare=partial(run_scenarios, path, tiny_llama, sft_adapter))
    assert statuses == [0] * 4, output
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", SCENARIOS)
def test_loss_and_gradients_are_those_of_separate_sequences(results, name):
    result = results[name]
    assert max(result[figure] for figure in ("loss", "gradient", "norm", "validation")) < 1e-4, result
    assert (result["tokens"] < 1.1) == ("a team" not in name)
    assert result["micro_batches"] == (2 if "cut" in name else 1)
    assert result["gather_ranks"] == (2 if "two nodes" in name else 0)
    assert result["replays"] == ([4, 4] if name == "replayed" else [])


def test_the_head_may_read_a_shared_token(one_rank, sft_adapter, monkeypatch):
    """Two examples have one prompt, and each its own micro-batch."""
    monkeypatch.setattr(
        pairs, "MESSAGES", [("Hello", *labels) for _, *labels in pairs.MESSAGES[:2]] + pairs.MESSAGES[2:3]
    )
    training = CUT | {"share_instruction": True, "max_steps": 1}
    result = lockstep.compare({"model": str(sft_adapter), "training": training})
    assert max(result["loss"], result["gradient"], result["validation"]) < 1e-4
