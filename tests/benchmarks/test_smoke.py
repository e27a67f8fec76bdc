"""The whole suite on tiny shapes, and the report of its results."""

import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch

from benchmarks.report.comparison import comparisons
from benchmarks.report.pages import write_report
from benchmarks.report.prediction import against_peers, our_prediction
from benchmarks.report.reward import reward_steps
from benchmarks.suite import smoke_cases
from pvminer_fast.planning.results import latest, read_results
from tests.support import forked, launch

pytestmark = pytest.mark.slow


def measure(case, results):
    """As the suite's worker does, but in a process that has its imports already."""
    from benchmarks.harness.recorder import Recorder

    module, function = case.target.split(":")
    recorder = Recorder(results, case.name, "smoke", "unknown", "bf16" if torch.cuda.is_available() else "fp32")
    getattr(import_module(module, "benchmarks.cases"), function)(recorder, **case.arguments)
    sys.exit(bool(recorder.failures))


def test_every_kind_of_case_runs_and_agrees_with_its_peer(tmp_path):
    for case in smoke_cases():
        if case.name != "attention" and not case.lacking:
            process = forked.Command(
                prepare=partial(measure, case, tmp_path / "results.jsonl"), MASTER_PORT=str(launch.free_port())
            )
            statuses, output = launch.finish([process])
            assert statuses == [0], output
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--output", tmp_path, "attention"]
    finished = subprocess.run(command, cwd=launch.ROOT, env=launch.environment(), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr + (tmp_path / "benchmarks.log").read_text()
    rows = read_results(tmp_path)
    assert {row.status for row in rows} == {"ok"}
    kinds = {"case", "first_step", "step", "head", "attention", "profile", "rank", "job", "prediction", "run"}
    assert {row.kind for row in rows} == kinds | {"reward"}

    assert [each.agrees for each in comparisons(rows)] == [True, True]
    assert all(each.flop_ratio > 1 for each in comparisons(rows))
    errors = [(value, row) for row in rows for key, value in row.values.items() if key in ("error", "gradient_error")]
    assert len(errors) > 10
    assert all(error < {"fp32": 1e-5, "bf16": 2e-2}[row.settings["precision"]] for error, row in errors)

    steps = [row for row in latest(rows, "step") if row.matches(workload="tiny")]
    tokens = {(row.settings["side"], row.settings["variant"]): row.values["work"]["tokens"] for row in steps}
    assert tokens["ours", "no-tree"] == pytest.approx(tokens["trl", "default"], rel=0.2)
    assert tokens["ours", "no-tree"] > 2 * tokens["ours", "default"]

    peers = list(against_peers(rows))
    assert "generate_batch" in [line["Peer"] for line in peers] and "void" not in [line["Speed"] for line in peers]
    drafted, plain = our_prediction(rows)
    assert float(drafted["Tokens a row a pass"]) > 2
    assert (plain["Tokens a row a pass"], plain["Fed in vain"]) == ("1.00", "0.0%")

    unlike, alike = (row.values for row in latest(rows, "reward") if row.matches(side="ours"))
    assert (unlike["samples/distinct"], alike["samples/distinct"]) == (8, 4)
    assert unlike["tokens/computed"] > 2 * alike["tokens/computed"]
    assert [line["Basis"] for line in reward_steps(rows)] == ["one run"] * 2

    write_report(rows, tmp_path / "report")
    page = (tmp_path / "report" / "README.md").read_text()
    training = ("Whole steps against peers", "Ablation", "Head", "Attention", "One rank of many", "A whole job")
    for title in (*training, "Prediction against peers", "Our prediction", "Learning from samples", "A whole run"):
        assert title in finished.stdout and f"### {title}" in page
