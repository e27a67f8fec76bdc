"""Jobs as processes: the real launch line, several ranks, signals and failures."""

import resource
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from pvminer_fast.training import train
from tests.support import faults, forked, launch, pairs
from tests.support.jobs import lines, losses, saved, steps_logged, weights
from tests.support.marks import slow
from tests.training import kills, signals
from tests.training.signals import TRAIN

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="starts ranks on the CPU")


@pytest.mark.parametrize("count", [1, slow(3)])
def test_a_signal_to_one_rank_stops_both_in_any_phase_and_deepspeed_resumes_on_another_count(one_rank, job, count):
    examples, settings = pairs.examples("MARKER. " + pairs.INSTRUCTION), {"training": {"shard_weights": True}}
    config, alone = job(examples, **settings), job(examples, output="alone", **settings)
    outputs = ""
    for function, number, where in [
        ("batching.tokens.ChatTokenizer.tokenize", signal.SIGUSR1, "while starting"),
        ("training.trainer.Trainer.logprobs", signal.SIGTERM, "in the reference pass"),
        ("training.trainer.Trainer.step", signal.SIGUSR1, "after step 1"),
        ("training.trainer.Trainer.validate", signal.SIGTERM, "after step 3"),
    ]:
        prepare = partial(faults.before, function, partial(signal.raise_signal, number), rank=1)
        statuses, output = forked.run("train", "--config", saved(config), ranks=2, prepare=prepare)
        assert statuses == [75, 75] and output.count(f"Stopped by a signal {where}.") == 2, output
        outputs += output
    assert "Traceback" not in outputs

    deepspeed = "deepspeed", "--num_gpus", count, "--master_port", launch.free_port()
    statuses, output = launch.finish(
        [launch.start(*deepspeed, TRAIN, "--config", saved(config), "training.recompute=true")]
    )
    assert statuses == [0] and "Resuming after step 3" in output, output

    train(alone)
    assert losses(config) == pytest.approx(losses(alone), rel=1e-4)
    torch.testing.assert_close(weights(config), weights(alone), rtol=0, atol=1e-4)
    written = b"".join(path.read_bytes() for path in config.output_dir.rglob("*") if path.is_file())
    assert "MARKER" not in outputs + output + written.decode(errors="ignore")


@pytest.mark.slow
def test_a_signal_that_kills_the_deepspeed_launcher_saves_and_stops_its_ranks(job):
    config = job(**signals.ENDLESS)
    signals.interrupt(signals.LINES["deepspeed"](saved(config), 1), config.output_dir, signal.SIGTERM, to_rank=False)


def test_killed_while_saving_and_run_again_equals_unbroken(tiny_qwen, tmp_path):
    data, jobs = pairs.write_pairs(tmp_path / "pairs.jsonl"), {"lora": kills.JOBS["lora"]}
    phases = "checkpoint", "pruning", "final save"
    assert kills.campaign(tiny_qwen, data, tmp_path, 1, 3, seed=0, jobs=jobs, phases=phases).total() == 3


def test_a_second_job_is_refused_and_one_dead_rank_ends_the_first(job):
    config = job(**signals.ENDLESS)
    processes = forked.start("train", "--config", saved(config), ranks=2)
    try:
        launch.wait_until(processes[0], lambda: steps_logged(config.output_dir))
        for command in ("train", "run"):
            statuses, output = forked.run(
                command, "--config", saved(config), "data.train=sample", "data.validation=null"
            )
            assert statuses == [1] and "Another job is using" in output, output
    finally:
        processes[1].kill()
    assert launch.finish(processes, timeout=60)[0] == [1, -9]


def test_a_nan_on_one_rank_stops_both_before_the_update(job):
    config = job(training={"save_every": 1})
    for prepare in (faults.nan_loss_in_step_2, faults.nan_gradient_in_step_2):
        statuses, output = forked.run("train", "--config", saved(config), ranks=2, prepare=prepare)
        assert statuses == [1, 1] and output.count("step 2 is not finite") == 2, output
        assert [path.name for path in (config.output_dir / "checkpoints").iterdir()] == ["step-00000001"]


def test_ranks_write_their_parts_of_a_checkpoint_at_the_same_time(job, tmp_path):
    config = job(lora=None, training={"max_steps": 1, "save_every": 1})
    prepare = partial(faults.writes_wait_for_each_other, tmp_path)
    statuses, output = forked.run("train", "--config", saved(config), ranks=2, prepare=prepare)
    assert statuses == [0, 0], output
    for name, weight in weights(config).items():
        stored = load_file(config.output_dir / "checkpoints" / "step-00000001" / f"{name}.safetensors")
        assert stored.keys() == {"weight", "exp_avg", "exp_avg_sq"} and torch.equal(stored["weight"], weight.flatten())


@pytest.mark.parametrize("command", ["run", "compare"])
def test_a_stop_between_stages_or_of_the_ranks_alone_has_its_own_status(job, command):
    arguments = (
        command,
        "--config",
        saved(job()),
        "data.train=sample",
        "data.validation=null",
        "data.template='{{ text }}'",
    )
    prepare = partial(faults.before, "pipeline.stages.Stages.check", partial(signal.raise_signal, signal.SIGUSR1))
    statuses, output = forked.run(*arguments, prepare=prepare)
    assert statuses == [75] and "Stopped by a signal" in output, output
    for status, wanted in [(75, 75), (3, 1)]:
        statuses, output = forked.run(*arguments, f"launcher=sh -c 'exit {status}'")
        assert statuses == [wanted], output


def test_a_write_that_fails_on_one_rank_stops_both_and_leaves_the_last_checkpoint_whole(job):
    """A limit on the size of files makes the system refuse a write halfway, as a full disk does."""
    config = job(lora=None, training={"save_every": 2, "keep_checkpoints": 1})
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10_000, 10_000))
    for function, call, rank, kept in [
        ("training.job.save_checkpoint", 2, 1, "step-00000002"),
        ("training.saving.save_torch_state_dict", 1, 0, "step-00000006"),
    ]:
        prepare = partial(faults.before, function, limit, rank=rank, call=call)
        statuses, output = forked.run("train", "--config", saved(config), ranks=2, prepare=prepare)
        assert statuses == [1, 1] and output.count("File too large") == 2 and "Traceback" not in output, output
        assert [path.name for path in (config.output_dir / "checkpoints").iterdir()] == [kept]
    assert not (config.output_dir / "model").exists()
    assert forked.run("train", "--config", saved(config))[0] == [0]
    assert [line["step"] for line in lines(config)] == [1, 2, 3, 4, 5, 6]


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
    assert result.stdout.count(" ok ") == 7
