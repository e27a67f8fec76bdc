"""Calibration, on invented results whose law is known."""

from dataclasses import asdict

import pytest

from pvminer_fast.costs.hardware import Cluster
from pvminer_fast.costs.speed import Speed
from pvminer_fast.costs.work import Work
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.named import MODELS
from pvminer_fast.planning.calibration import fit, predict
from pvminer_fast.planning.results import Result, append_result

WORK = {"long": Work(6600, 16e6, 3200), "short": Work(13_000, 2e6, 11_000), "small": Work(600, 1e5, 400)}


def invented(model, workload, rate, device="NVIDIA H100 80GB HBM3", peak_bytes=1):
    """A GPU that does `rate` useful FLOP/s whatever the work, and waits 30 ms a step."""
    shape, work = MODELS[model], WORK[workload]
    values = {"work": asdict(work), "micro_batches": 1, "recomputed_layers": 0, "peak_bytes": peak_bytes}
    return Result(
        kind="step",
        case="invented",
        run="1",
        device=device,
        settings={"side": "ours", "model": model, "workload": workload, "variant": "default"},
        seconds=[work.flops(shape, 16) / rate + 0.03],
        values=values | {"memory_model": asdict(MemoryModel(shape, 16))},
    )


def test_a_fit_to_three_models_predicts_the_fourth():
    rows, cluster = [invented(model, workload, 300e12) for model in MODELS for workload in WORK], Cluster.named("h100")
    held_out = [row for row in rows if row.matches(model="llama-3.2-3b")]
    speed = fit(Speed(), [row for row in rows if row not in held_out], cluster)
    for row in held_out:
        assert predict(speed, row, cluster) == pytest.approx(row.median, rel=0.1)
    assert predict(Speed(), held_out[0], cluster) < 0.75 * held_out[0].median
    assert speed.traffic == pytest.approx(Speed().traffic)  # one GPU says nothing of it


def test_a_users_results_move_the_plan_and_are_named(plan, tmp_path):
    for workload in ("long", "short"):
        append_result(
            tmp_path / "results.jsonl",
            invented(
                "llama-3.1-8b",
                workload,
                200e12,
            ),
        )
    one, eight = (plan("--model", "llama-3.1-8b", "--gpus", count, "--results", tmp_path) for count in (1, 8))
    assert one["step_seconds"] == pytest.approx(invented("llama-3.1-8b", "long", 200e12).median, rel=0.1)
    assert (one["basis"], eight["basis"]) == ("extrapolated", "projected")
    assert str(tmp_path) in one["advice"][-1] and "H100 80GB" in one["advice"][-1]


@pytest.mark.parametrize(
    ("device", "gpu"), [("NVIDIA RTX 4090", "a100"), ("NVIDIA H100 PCIe", "h100"), ("NVIDIA GH200 480GB", "h200")]
)
def test_results_from_an_unknown_gpu_only_project(plan, tmp_path, device, gpu):
    append_result(tmp_path / "results.jsonl", invented("llama-3.1-8b", "long", 200e12, device=device))
    answer = plan("--model", "llama-3.1-8b", "--gpu", gpu, "--results", tmp_path)
    assert answer["basis"] == "projected" and device in answer["advice"][-1]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (
            invented("llama-3.1-8b", "long", 1e11, device="A CPU", peak_bytes=0).model_dump_json(),
            "no steps timed on a GPU",
        ),
        ('{"step": 1, "loss": 0.7}', "line 1"),
        ('{"version": 2}', "format version 2"),
    ],
)
def test_results_that_cannot_calibrate_are_refused(plan, tmp_path, line, named):
    (tmp_path / "results.jsonl").write_text(line)
    assert named in plan("--model", "llama-3.1-8b", "--results", tmp_path)
