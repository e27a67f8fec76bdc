"""The candidate kernels compute what the present ones do, and compile for the GPUs that they are meant for."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.cases.candidates import attention, candidates
from benchmarks.cases.setups import MODELS
from benchmarks.harness.recorder import Recorder
from benchmarks.report.tables import result_tables
from pvminer_fast.planning.results import read_results
from pvminer_kernels.attention.reference import tree_attention
from pvminer_kernels.probe import Probe, branching_tree, compare
from tests.support import launch

pytestmark = pytest.mark.slow


def test_each_way_of_attention_matches_the_definition(device):
    ends, dtype = branching_tree(270, [70, 21]), torch.bfloat16 if device.type == "cuda" else torch.float32
    inputs, ways = attention.ways(Probe(device, dtype), MODELS["tiny"], ends)
    outcomes = {name: compare(way, lambda *qkv: tree_attention(*qkv, ends, 0.25), inputs) for name, way in ways.items()}
    assert len(outcomes) == 7 and all(outcome.passed for outcome in outcomes.values()), outcomes


def test_the_case_gives_a_table(tmp_path, device):
    precision, bound = ("bf16", 2e-2) if device.type == "cuda" else ("fp32", 1e-5)
    candidates(Recorder(tmp_path / "results.jsonl", "candidates", "run", "", precision), [("tiny", "tiny-chat")])
    rows = read_results(tmp_path)
    assert {row.status for row in rows} == {"ok"} and max(row.values["error"] for row in rows) < bound
    [table] = result_tables(rows)
    assert [line["Speed"] for line in table.lines if line["Way"] == "present"][:2] == ["1.00x"] * 2


def test_they_fit_an_h100():
    command = [sys.executable, "-m", "tests.benchmarks.compile_candidates"]
    output = subprocess.check_output(command, env=launch.environment(TRITON_INTERPRET="0"), cwd=launch.ROOT)
    builds = [json.loads(line) for line in output.splitlines()]
    assert len(builds) == 5 and all(build["tma"] and build["tensor_cores"] for build in builds)
    assert max(build["shared"] for build in builds) <= 227 * 1024
