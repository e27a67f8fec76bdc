"""The written config and SLURM script. Shell scripts stand in for `srun` and `scontrol`."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch

from pvminer_fast.config import load_config
from tests.support import launch
from tests.support.slurm import SRUN, submit

UNTIL_SIGNALLED = """#!/bin/bash
trap 'sleep 0.3; echo saved; exit 1' USR1 TERM
touch started
while true; do sleep 0.05; done
"""


@pytest.fixture
def script(plan, tmp_path):
    folder = tmp_path / "it's a; folder"
    plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", folder)
    return folder / "job.sbatch"


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_script_passes_shellcheck(script):
    checked = subprocess.run(["shellcheck", script], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_script_asks_for_the_planned_nodes_and_keeps_its_path_as_text(script):
    assert {"#SBATCH --nodes=2", "#SBATCH --ntasks-per-node=8", "#SBATCH --requeue"} <= {
        *script.read_text().splitlines()
    }
    statuses, output = launch.finish([submit(script, '#!/bin/bash\nprintf "%s\\n" "$@" "$TRITON_CACHE_DIR"; exit 3')])
    *_, config, cache = output.splitlines()
    assert statuses == [3] and "requeue" not in output
    assert load_config(config).training.examples_per_step == 128
    assert cache.startswith("/tmp/")


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)]
)
def test_a_signal_lets_the_ranks_save_and_only_the_time_limit_requeues(script, send, number):
    job = submit(script, UNTIL_SIGNALLED)
    launch.wait_until(job, script.with_name("started").exists)
    time.sleep(0.2)
    send(job.pid, number)
    statuses, output = launch.finish([job], timeout=60)
    assert statuses == [1]
    assert "saved" in output
    assert ("scontrol requeue" in output.partition("saved")[2]) == (number == signal.SIGUSR1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="starts two ranks on the CPU")
def test_its_launch_line_trains_on_two_nodes_with_the_users_settings(plan, user_config, tmp_path):
    plan("--config", user_config, "--gpus", 2, "--gpus-per-node", 1, "--output", tmp_path / "job")
    assert load_config(tmp_path / "job" / "config.yaml") == load_config(user_config)
    job = submit(tmp_path / "job" / "job.sbatch", SRUN, "training.max_steps=2", "training.examples_per_step=2")
    statuses, output = launch.finish([job])
    assert statuses == [0], output
    assert "2 rank(s)" in output
    steps = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert [(step["step"], step["examples"]) for step in steps] == [(1, 2), (2, 2)]
    assert (tmp_path / "run" / "adapter" / "adapter_model.safetensors").exists()


def test_nothing_is_overwritten_and_nothing_written_for_a_job_that_does_not_fit(plan, script, tmp_path):
    assert plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", script.parent)["fits"]
    script.write_text("edited")
    assert "did not write it" in plan("--model", "llama-3.3-70b", "--gpus", 16, "--output", script.parent)
    assert script.read_text() == "edited"
    assert "does not fit" in plan("--model", "llama-3.3-70b", "--output", tmp_path / "new")
    assert not (tmp_path / "new").exists()
