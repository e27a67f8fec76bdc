"""What an earlier release stored still opens. `tests/stored/training-1` is a job stopped after step 2 of 3."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from pvminer_fast.training import train
from pvminer_fast.training.trainer import Trainer
from tests.annotations.support import read_jsonl, write_jsonl
from tests.support.jobs import losses, weights
from tests.support.launch import ROOT


@pytest.fixture
def stored(one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "training-1", tmp_path / "job"))
    return load_config("config.yaml")


def test_version_1_resumes_from_its_checkpoint_and_cache(stored, monkeypatch):
    wanted, steps, step = losses(stored), [], Trainer.step
    monkeypatch.delattr(Trainer, "logprobs")  # every reference log-prob must come from the cache
    monkeypatch.setattr(
        Trainer, "step", lambda trainer, prepared: steps.append(trainer.done) or step(trainer, prepared)
    )
    train(stored)
    assert steps == [2]
    assert losses(stored) == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(weights(stored), load_file("finished.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["resolved_config.json", "checkpoints/step-00000002/checkpoint.json"])
def test_a_newer_version_is_refused(stored, name):
    path = stored.output_dir / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        train(stored)


def test_a_newer_reference_cache_is_refused(stored):
    (path,) = stored.output_dir.glob("reference/*/*.safetensors")
    save_file({key: value.clone() for key, value in load_file(path).items()}, path, {"version": "2"})
    with pytest.raises(UserError, match="format version 2"):
        train(stored)


def test_a_job_whose_rows_now_give_other_ids_is_told_why_and_left_whole(stored):
    """Version 1 did not read a `system` column, so this is the job that it would have stored for these rows."""
    write_jsonl(stored.data.train, [row | {"system": "Be brief."} for row in read_jsonl(stored.data.train)])
    files = [path for path in stored.output_dir.rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    with pytest.raises(UserError, match=r"an earlier release began this job.*`system` column"):
        train(stored)
    assert [path.read_bytes() for path in files] == before
