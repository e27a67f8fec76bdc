"""The GPU tests, as the suite's first case."""

import pytest

from benchmarks.harness.recorder import Recorder


def gpu_tests(recorder: Recorder) -> None:
    with recorder.measuring("tests") as row:
        row.values["exit_code"] = int(pytest.main(["tests/gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]))
        if row.values["exit_code"]:
            raise RuntimeError("The GPU tests failed; their output is above.")
