"""`tests/stored/run-1` is a finished `run` in version 1, on the model of `training-1`, which lay elsewhere then."""

import shutil
from pathlib import Path

import pytest

import pvminer_fast
from pvminer_fast.pipeline import stages
from pvminer_fast.pipeline.timing import read_timing
from tests.annotations.support import read_jsonl
from tests.support.launch import ROOT

STORED = ROOT / "tests" / "stored"
PROMPT = {"codebook": "pv-miner", "template": "Label: {{ text }}", "max_new_tokens": 6, "precision": "fp32"}


@pytest.fixture(autouse=True)
def moved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run-1", tmp_path / "job"))
    shutil.copytree(STORED / "training-1" / "model", "model")
    monkeypatch.delattr(stages, "train_in_process")


def contents():
    made = ("sft", "preference", "predictions", "data", "pairs.jsonl", "confusions.json")
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and path.parts[1] in made}


def test_nothing_is_trained_or_predicted_again_and_the_model_is_exported_from_the_moved_base():
    before = contents()
    for _ in range(2):  # the first rewrites the ledger
        results = pvminer_fast.run("config.yaml")
        assert (results.exported, results.models["preference"].title) == ("sft", "SFT + pvminer")
    assert before.items() <= contents().items()
    assert {path.name for path in contents().keys() - before} == {"sft+vote-validation.jsonl", "sft+vote-test.jsonl"}
    assert {"sft", "preference", "predict on test"} <= {*read_timing("out").untimed}
    stored = read_jsonl(Path("out/predictions/sft-test.jsonl"))
    rows = pvminer_fast.predict("out/model", "out/data/test.jsonl", **PROMPT)
    assert [row["output"] for row in rows] == [row["output"] for row in stored]


def test_its_predictions_are_continued_and_scored(monkeypatch):
    monkeypatch.delattr("pvminer_fast.inference.local.LocalModel.replies")
    files = "out/data/test.jsonl", "out/predictions/sft-test.jsonl"
    assert len(pvminer_fast.predict("out/sft/adapter", *files, base="model", **PROMPT)) == 2
    assert pvminer_fast.evaluate(*files).rates.cut_off == 1
