"""Samples drawn inside a job are those of the weights as they stand, and leave the job as it was."""

import copy
import json
import sys
from pathlib import Path

import pytest

from pvminer_fast.errors import UserError
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.training import ranks
from pvminer_fast.training.sampling import sample
from tests.support import launch, lockstep
from tests.support.decoding import answers, request

STOPS, SETTINGS = range(10, 30), {"samples": 2, "limit": 8, "seed": 3}


def samples_between_steps(model, lora):
    """Ranks take unequal shares, and so run unequal numbers of passes."""
    trainer, plain = lockstep.start({"model": model, "lora": lora, "training": {"learning_rate": 0.02}})
    own, drawn = trainer.examples[: 3 - 3 * ranks.rank()], []
    for step in trainer.steps():
        lockstep.copy_weights(trainer, plain)
        found = [[(row.answer, row.stopped) for row in rows] for rows in sample(trainer, own, STOPS, **SETTINGS)]
        merged = copy.deepcopy(plain.model).float()
        merged = merged.merge_and_unload() if lora else merged
        work = (request(at, one.instruction, one.rest, 8, STOPS, 2, seed=3) for at, one in enumerate(own))
        assert found == answers(Decoder(merged), work)
        assert trainer.step(step)["loss"] == pytest.approx(plain.backward(step.examples), rel=1e-4)
        drawn.append(found)
    trainer.engine.close()
    assert not own or drawn[0] != drawn[-1]
    return drawn[0]


@pytest.mark.parametrize("lora", [{"rank": 4}, None])
def test_on_one_rank(one_rank, tiny_qwen, lora):
    assert len(samples_between_steps(str(tiny_qwen), lora)) == 3


def test_two_ranks_draw_the_same(one_rank, tiny_qwen, tmp_path):
    statuses, output = launch.finish(launch.start_ranks(2, "-m", "tests.training.test_sampling", tiny_qwen, tmp_path))
    assert statuses == [0, 0], output
    alone = json.dumps(samples_between_steps(str(tiny_qwen), None))
    assert (tmp_path / "0").read_text() == alone


def test_sharded_weights_are_refused_by_name(one_rank, tiny_qwen):
    trainer, _ = lockstep.start({"model": str(tiny_qwen), "training": {"shard_weights": True}})
    with pytest.raises(UserError, match="shard_weights"):
        sample(trainer, trainer.examples, STOPS, **SETTINGS)
    trainer.engine.close()


if __name__ == "__main__":
    with ranks.process_group():
        for lora in ({"rank": 4}, None):
            Path(sys.argv[2], str(ranks.rank())).write_text(json.dumps(samples_between_steps(sys.argv[1], lora)))
