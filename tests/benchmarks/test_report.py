"""The report's arithmetic and labels, on invented rows."""

import pytest

from benchmarks.harness.runner import ROOT
from benchmarks.report import planner
from benchmarks.report.comparison import comparisons, step_rows, utilisation
from benchmarks.report.pages import render, write_report
from benchmarks.report.tables import result_tables
from pvminer_fast.errors import UserError
from pvminer_fast.planning.calibration import SHIPPED, usable_rows
from pvminer_fast.planning.results import Result, read_results

FIRST_STEP = {"logps/chosen": -100.0, "logps/rejected": -110.0, "grad_norm": 2.0}


def row(kind, side, seconds, values, layers=80, device="A CPU", run="1"):
    settings = {"precision": "fp32", "side": side, "model": "llama-3.3-70b", "layers": layers, "workload": "chat"}
    settings |= {"variant": "default"} if kind == "step" else {}
    return Result(kind=kind, case=side, run=run, device=device, settings=settings, seconds=seconds, values=values)


def step(side, seconds, flops, first_step=None, **more):
    values = {"pairs": 16, "flops": flops, "matmul_rate": 100, "work": {"tokens": 1}, "peak_bytes": 0}
    return row("step", side, seconds, values | {"first_step": first_step}, **more)


def test_ratios_come_from_the_newest_rows_of_one_device():
    rows = [
        step("ours", [9], 100),
        step("ours", [1, 2, 7], 100, run="2"),
        step("trl", [10], 300),
        step("trl", [99], 300, device="Another CPU"),
    ]
    [found] = comparisons(rows)
    assert (found.speed_ratio, found.flop_ratio, utilisation(found.ours)) == (5, 3, 0.5)
    assert result_tables(rows)[0].lines[0]["Basis"] == "measured, two runs"


@pytest.mark.parametrize(
    ("change", "shown"), [({}, "5.00x"), ({"grad_norm": 2.01}, "void"), ({"logps/rejected": -110.1}, "void")]
)
def test_a_ratio_is_void_when_the_sides_disagree(change, shown):
    rows = [row("first_step", "ours", [], FIRST_STEP), step("ours", [2], 1), step("trl", [10], 1, FIRST_STEP | change)]
    assert result_tables(rows)[0].lines[0]["Speed"] == shown


def test_slices_give_a_whole_model_marked_as_extrapolated():
    slices = [step("ours", [0.5 + 0.25 * layers], 7 + 3 * layers, layers=layers) for layers in (2, 4, 8)]
    *_, whole = step_rows(slices)
    assert (whole.basis, whole.settings["layers"]) == ("extrapolated", 80)
    assert (whole.median, whole.values["flops"]) == pytest.approx((20.5, 247))


def test_without_gpu_rows_it_says_so_and_names_stay_text(monkeypatch):
    monkeypatch.setattr(planner, "_PLANNED_GPUS", planner._PLANNED_GPUS[:1])
    monkeypatch.setattr(planner, "_SCALED", planner._SCALED[:1])
    files = render([step("ours", [1], 1, device="<script>x</script> | ![a](http://b.invalid) CPU")])
    for name in ("README.md", "report.html"):
        assert "Every GPU figure here is a projection" in files[name]
        assert "<script>" not in files[name]
    assert files["report.html"].count("<img ") == files["report.html"].count('<img src="data:') == 1


def test_it_does_not_write_over_other_files(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="not a report's"):
        write_report([], tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_committed_report_and_calibration_are_those_of_the_committed_results():
    rows = read_results(ROOT / "benchmarks" / "results")
    assert read_results(SHIPPED) == sorted(usable_rows(rows), key=lambda row: row.run)
    assert (ROOT / "docs" / "report" / "README.md").read_text() == render(rows)["README.md"]
