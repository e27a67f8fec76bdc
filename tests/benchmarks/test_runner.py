import pytest

from benchmarks.harness.runner import LOG, RESULTS, Case, Options, run_cases
from pvminer_fast.errors import UserError
from pvminer_fast.planning.results import read_results


def case(name, seconds=0):
    return Case(name, f"tests.benchmarks.troubled_cases:{name}", seconds)


def options(folder, limit=300):
    return Options(folder, "fp32", "abc", limit, ahead=1)


def test_a_crash_loses_only_its_case_and_a_later_call_continues(tmp_path):
    cases = [case("crash_after_a_row"), case("hang", seconds=301), case("out_of_memory_then_fine")]
    assert list(run_cases(cases, options(tmp_path)).values()) == ["failed", "left for the next call", "ok"]
    trials = [row for row in read_results(tmp_path / RESULTS) if row.kind == "trial"]
    seen = [(row.settings["size"], row.status) for row in trials]
    assert seen == [("before the crash", "ok"), ("large", "out_of_memory"), ("small", "ok")]
    assert (trials[-1].repeats, trials[-1].spread, trials[-1].commit) == (3, 1.5, "abc")
    assert "torch" in trials[-1].versions

    outcomes = run_cases([case("out_of_memory_then_fine"), case("hang"), cases[0]], options(tmp_path, limit=1))
    assert list(outcomes.values()) == ["done earlier", "timeout", "left for the next call"]
    assert {path.name for path in tmp_path.iterdir()} == {RESULTS, LOG}


@pytest.mark.parametrize("name", [RESULTS, LOG])
def test_another_programs_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    with pytest.raises(UserError):
        run_cases([case("hang")], options(tmp_path))
    assert (tmp_path / name).read_text() == '{"mine": 1}\n'
