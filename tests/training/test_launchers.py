"""Jobs as processes: the real launch line, several ranks, signals and failures."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from pvminer_fast.training import train
from tests.support import launch, pairs
from tests.support.jobs import lines, losses, weights

TRAIN = launch.ROOT / "pvminer_fast" / "train.py"
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="starts two ranks on the CPU")


def saved(config):
    path = config.output_dir.with_suffix(".yaml")
    path.write_text(config.model_dump_json())
    return path


def test_a_signal_to_one_rank_stops_both_and_deepspeed_resumes_on_another_count(one_rank, job):
    examples, settings = (
        pairs.examples("MARKER. " + pairs.INSTRUCTION),
        {"training": {"epochs": 8, "shard_weights": True}},
    )
    config, alone = job(examples, **settings), job(examples, output="alone", **settings)
    processes = launch.start_ranks(2, TRAIN, "--config", saved(config))
    metrics = config.output_dir / "metrics.jsonl"
    while processes[0].poll() is None and not (metrics.exists() and metrics.stat().st_size):
        time.sleep(0.01)
    processes[1].send_signal(signal.SIGTERM)
    statuses, first_output = launch.finish(processes)
    assert statuses == [1, 1], first_output
    assert f"Stopped by a signal after step {len(lines(config))}" in first_output
    assert "Traceback" not in first_output

    deepspeed = [Path(sys.executable).with_name("deepspeed"), "--master_addr", "127.0.0.1", "--num_gpus", "3"]
    command = [
        *deepspeed,
        "--master_port",
        str(launch.free_port()),
        TRAIN,
        "--config",
        saved(config),
        "training.recompute=true",
    ]
    resumed = subprocess.run(command, capture_output=True, text=True, env=launch.environment(), timeout=400)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step" in resumed.stderr

    train(alone)
    assert losses(config) == pytest.approx(losses(alone), rel=1e-4)
    torch.testing.assert_close(weights(config), weights(alone), rtol=0, atol=1e-4)
    written = b"".join(path.read_bytes() for path in config.output_dir.rglob("*") if path.is_file())
    assert "MARKER" not in first_output + resumed.stdout + resumed.stderr + written.decode(errors="ignore")


def test_one_dead_rank_ends_the_job(job):
    config = job(training={"max_steps": 10**4})
    processes = launch.start_ranks(2, TRAIN, "--config", saved(config))
    while processes[0].poll() is None and not (config.output_dir / "metrics.jsonl").exists():
        time.sleep(0.05)
    processes[1].kill()
    assert launch.finish(processes, timeout=60)[0] == [1, -9]


@pytest.mark.parametrize(("override", "message"), [("training.epoch=1", "Did you mean `epochs`?"), ("seed=0", "row 2")])
def test_a_mistake_is_one_short_message_before_torch_is_imported(job, override, message):
    config = job()
    config.data.train.write_text(
        '{"prompt": "a", "chosen": "b", "rejected": "c"}\n{"prompt": "MARKER", "chosen": "b"}\n'
    )
    command = [sys.executable, "-X", "importtime", TRAIN, "--config", saved(config), override]
    result = subprocess.run(command, capture_output=True, text=True)
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert result.returncode == 1
    assert message in line
    assert "MARKER" not in line
    assert "| torch\n" not in result.stderr


def test_doctor_prints_versions_and_probes():
    result = subprocess.run([sys.executable, "-m", "pvminer_fast", "doctor"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert torch.__version__.partition("+")[0] in result.stdout
    assert result.stdout.count(" ok ") == 4
