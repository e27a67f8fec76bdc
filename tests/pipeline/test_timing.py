"""The ledger's seconds, under a clock that the test moves."""

from types import SimpleNamespace

import pytest

from pvminer_fast.errors import Stopped, UserError
from pvminer_fast.files import stopwatch
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.timing import read_timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock.now)
    return clock


def train(folder, clock, key, seconds, stopped=False):
    """One second before the stage, and two of start-up within it."""
    ledger = Ledger(folder)
    clock.now += 1

    def work(path):
        with ledger.watch.part("start-up"):
            clock.now += 2 + seconds
            ledger.watch.credit({"steps": seconds})
        if stopped:
            raise Stopped("here")
        (path / "adapter").mkdir(parents=True)

    ledger.stage("sft", key, work, result="adapter")


def test_restarts_add_up_and_a_finished_run_adds_nothing(tmp_path, clock):
    with pytest.raises(Stopped):
        train(tmp_path, clock, "a", 10, stopped=True)
    train(tmp_path, clock, "a", 30)
    train(tmp_path, clock, "a", 500)
    timing = read_timing(tmp_path)
    assert timing.stages == {"sft": {"rest": 0, "start-up": 4, "steps": 40}, "between stages": {"rest": 2}}
    assert timing.table[1] == [
        ["sft", "44.0", "96%", "start-up 4.0, steps 40.0"],
        ["between stages", "2.0", "4%", ""],
        ["total", "46.0", "", ""],
    ]


def test_a_stage_that_is_redone_starts_at_zero_and_one_that_comes_back_brings_its_seconds(tmp_path, clock):
    found = []
    for key, seconds in (("a", 10), ("b", 20), ("a", 500)):
        train(tmp_path, clock, key, seconds)
        found.append(read_timing(tmp_path).stages["sft"]["steps"])
    assert found == [10, 20, 10]


def test_seeds_are_added_up(tmp_path, clock):
    with pytest.raises(UserError, match=r"has no run\.json"):
        read_timing(tmp_path)
    for seed, seconds in enumerate((10, 20)):
        train(tmp_path / f"seed-{seed}", clock, "a", seconds)
    assert read_timing(tmp_path).total == 36
