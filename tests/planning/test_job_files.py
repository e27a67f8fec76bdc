"""The written config and SLURM script. Shell scripts stand in for `srun` and `scontrol`."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch

from pvminer_fast.config import load_config
from tests.support import launch
from tests.support.jobs import steps_logged
from tests.support.marks import slow
from tests.support.pairs import write_pairs
from tests.support.slurm import SRUN, submit

UNTIL_SIGNALLED = """#!/bin/bash
trap 'sleep 0.3; echo saved; exit 75' USR1
trap 'exit 137' TERM
echo $$ > pid; mv pid started
while true; do sleep 0.05; done
"""


@pytest.fixture
def script(plan, tmp_path):
    folder = tmp_path / "it's a; folder"
    plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", folder)
    write_pairs(folder / "pairs.jsonl")
    return folder / "job.sbatch"


def option(folder, name):
    return int(
        re.search(rf"#SBATCH --{name}\D*(\d+)$", (folder / "job.sbatch").read_text().replace("USR1", ""), re.M)[1]
    )


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_script_passes_shellcheck(script):
    checked = subprocess.run(["shellcheck", script], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_script_asks_for_the_planned_nodes_and_keeps_its_path_as_text(script):
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=8", "#SBATCH --requeue"} <= {
        *script.read_text().splitlines()
    }
    srun = '#!/bin/bash\necho "$*"; echo "$TRITON_CACHE_DIR"; cp "${@: -1}" given.yaml; exit 3'
    statuses, output = launch.finish([submit(script, srun, "seed=5", SLURM_CPUS_PER_TASK="6")])
    options, cache, *_ = output.splitlines()
    assert statuses == [1] and "status 3" in output and "REQUEUED" not in output
    given = load_config(script.with_name("given.yaml"))
    assert (given.training.examples_per_step, given.seed) == (128, 5)
    assert "--cpus-per-task=6" in options.split() and cache.startswith("/tmp/")


@pytest.mark.parametrize(("event", "requeued"), [
    ("time limit", True), ("pre-emption", True), ("grace time", True), ("scancel", False), ("no progress", False),
])  # fmt: skip
def test_a_signal_lets_the_ranks_save_and_the_job_requeues_unless_it_was_cancelled(script, event, requeued):
    job = submit(script, UNTIL_SIGNALLED, SLURM_RESTART_COUNT="100" if event == "no progress" else "1")
    launch.wait_until(job, (started := script.with_name("started")).exists)
    if event == "scancel":
        script.with_name("cancelled").touch()
    if event == "grace time":  # the ranks hear of it, and the script does not
        os.kill(int(started.read_text()), signal.SIGUSR1)
    else:
        os.kill(job.pid, signal.SIGUSR1 if event == "time limit" else signal.SIGTERM)
    statuses, output = launch.finish([job], timeout=60)
    assert statuses == [75] and "saved" in output, output
    assert ("REQUEUED" in output.partition("saved")[2]) == requeued


def test_the_time_limit_stops_and_requeues_the_whole_method_too(script, tiny_qwen):
    job = submit(script, UNTIL_SIGNALLED, f"model={tiny_qwen}", "data.train=sample", "data.template='{{ text }}'")
    launch.wait_until(job, script.with_name("started").exists)
    os.kill(job.pid, signal.SIGUSR1)
    statuses, output = launch.finish([job], timeout=60)
    assert statuses == [75] and re.search("sft: starting.*saved.*REQUEUED", output, re.S), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="starts two ranks on the CPU")
@pytest.mark.parametrize("objective", ["sft", slow("pvminer")])
def test_on_messages_it_runs_the_whole_method_on_two_nodes(plan, user_config, tmp_path, objective):
    plan("--config", user_config, "--gpus", 2, "--gpus-per-node", 1, "--output", tmp_path / "job")
    assert load_config(tmp_path / "job" / "config.yaml") == load_config(user_config)
    script, out = tmp_path / "job" / "job.sbatch", tmp_path / "run"
    short = "training.max_steps=2", "training.examples_per_step=2", "training.saved_adapters=1", "sft.max_steps=3"
    short += "predict.max_new_tokens=2", "data.template='{{ text }}'"
    statuses, output = launch.finish([submit(script, SRUN, *short, f"objective={objective}")])
    assert statuses == [0] and "REQUEUED" not in output, output
    steps = {"sft": 3} | ({} if objective == "sft" else {"preference": 2})
    assert output.count("2 rank(s)") == len(steps)
    assert {
        name: steps_logged(out / name) for name in json.loads((out / "results.json").read_text())["models"]
    } == steps


def test_the_time_limit_allows_for_sft_and_prediction_and_the_warning_for_a_checkpoint(plan, tmp_path):
    def written(*arguments):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return plan("--model", "llama-3.1-8b", "--gpus", 8, "--output", folder, *arguments), folder

    pairs, on_pairs = written(f"data.train={write_pairs(tmp_path / 'pairs.jsonl')}")
    assert option(on_pairs, "time") == pytest.approx(35 + 90 * pairs["hours"], abs=2)
    usual = option(written("data.train=sample")[1], "time")
    assert usual > option(on_pairs, "time") + 4  # SFT and the predictions, with two loads
    sft = written("objective.name=sft", "training.epochs=100")[0]["hours"]
    assert option(written("data.train=sample", "sft.epochs=103")[1], "time") - usual == pytest.approx(90 * sft, rel=0.1)
    assert option(written("lora=null")[1], "signal") > 300 + 96e9 / 0.5e9 > option(on_pairs, "signal") > 300


def test_the_time_limit_allows_for_one_load_a_stage_however_many_adapters_are_scored(plan, tmp_path):
    def minutes(adapters):
        settings = "data.train=sample", f"training.saved_adapters={adapters}"
        plan("--model", "llama-3.1-8b", "--gpus", 8, "--output", tmp_path / str(adapters), *settings)
        return option(tmp_path / str(adapters), "time")

    assert minutes(10) - minutes(1) <= 1


def test_nothing_is_overwritten_and_nothing_written_for_a_job_that_does_not_fit(plan, script, tmp_path):
    assert plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", script.parent)["fits"]
    script.write_text("edited")
    assert "did not write it" in plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", script.parent)
    assert script.read_text() == "edited"
    assert "does not fit" in plan("--model", "llama-3.3-70b", "--output", tmp_path / "new")
    assert not (tmp_path / "new").exists()
