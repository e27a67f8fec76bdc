"""`report_to`, against the real libraries with their stores in a folder."""

import sys

import pytest

from pvminer_fast.errors import UserError
from pvminer_fast.training import train
from tests.annotations.support import MARKER, read_jsonl
from tests.support import pairs
from tests.support.jobs import tiny_job


def test_both_trackers_get_the_numbers_and_no_text(one_rank, tiny_qwen, tmp_path, monkeypatch):
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (store | quiet).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["pvminer-fast", f"data.system={MARKER}"])
    settings = {"report_to": ["wandb", "mlflow"], "data": {"system": MARKER}, "training": {"max_steps": 2}}
    train(tiny_job(tiny_qwen, out := tmp_path / "out", pairs.write_pairs(tmp_path / "pairs.jsonl"), settings))
    import mlflow
    import wandb

    wandb.teardown()
    [run] = mlflow.search_runs(experiment_names=["pvminer-fast"], output_format="list")
    losses = [line["loss"] for line in read_jsonl(out / "metrics.jsonl")]
    assert [one.value for one in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")] == losses
    assert "validation.loss" in run.data.metrics and run.data.params["training.max_steps"] == "2"
    [sent] = (out / "wandb").glob("offline-run-*/*.wandb")
    assert repr(losses[1]).encode()[:12] in sent.read_bytes()
    stored = [
        path
        for folder in (sent.parent, tmp_path / "mlruns")
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".log"
    ]
    assert not any(MARKER.encode() in path.read_bytes() for path in stored)


def test_a_missing_library_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr("pvminer_fast.training.trackers.find_spec", lambda name: None)
    with pytest.raises(UserError, match="wandb is not installed"):
        train(tiny_job("unused", tmp_path, "unused", {"report_to": "wandb"}))
