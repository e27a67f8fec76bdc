"""Send SIGTERM and SIGUSR1 through every real launch line, to what the user started and to one rank.

    python -m tests.training.signals [LINE ...]

Each job must save, stop and leave no process behind, and the next must resume from there. It takes a few minutes.
"""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

from tests.support import launch, slurm
from tests.support.jobs import saved, steps_logged, tiny_job

TRAIN = launch.ROOT / "pvminer_fast" / "train.py"
MESSAGES = "data.train=sample", "data.validation=null", "data.template='Label: {{ text }}'"
ENDLESS = {"training": {"max_steps": 10**5, "save_every": 10**5}}


def _deepspeed(ranks):
    return f"deepspeed --num_gpus {ranks} --master_port {launch.free_port()}"


def _job_script(path, *overrides):
    script = path.with_suffix("") / "job" / "job.sbatch"
    if not script.exists():
        options = "--config", path, "--gpus", 2, "--gpus-per-node", 1, "--output", script.parent
        statuses, output = launch.finish([launch.start("pvminer-fast", "plan", *options)])
        assert statuses == [0], output
    return slurm.submit(script, slurm.SRUN, *overrides)


def _run(path, *overrides):
    return launch.start("pvminer-fast", "run", "--config", path, *MESSAGES, *overrides)


LINES = {
    "train": lambda path: launch.start("pvminer-fast", "train", "--config", path),
    "deepspeed": lambda path, ranks=2: launch.start(*_deepspeed(ranks).split(), TRAIN, "--config", path),
    "torchrun": lambda path: launch.start("torchrun", "--master-port", launch.free_port(), TRAIN, "--config", path),
    "job-script": _job_script,
    "run": _run,
    "run-job-script": lambda path: _job_script(path, *MESSAGES),
    "run-deepspeed": lambda path: _run(path, f"launcher={_deepspeed(1)}"),
}


def interrupt(job, folder, number, to_rank):
    """Signal a job once it has trained a step in `folder`, and check how it ends. Return its output."""
    earlier, family = steps_logged(folder), []
    try:
        launch.wait_until(job, lambda: steps_logged(folder) > earlier)
        family = [top := psutil.Process(job.pid), *top.children(recursive=True)]
        ranks = [process for process in family if _is_rank(process)]
        (ranks[-1] if to_rank else top).send_signal(number)
        status = job.wait(120)
        saved_by_then = set(folder.glob("checkpoints/step-*"))
        _, output = launch.finish([job], timeout=120)  # its output stays open until every process has ended
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    last = folder / "checkpoints" / f"step-{steps_logged(folder):08d}"
    by_a_library = Path(job.args[0]).name in ("deepspeed", "torchrun")
    assert (status != 0 if by_a_library else status == 75) and last.exists(), output
    assert f"Stopped by a signal after step {steps_logged(folder)}." in output, output
    assert not earlier or f"Resuming after step {earlier}." in output, output
    # A scheduler ends what is left when the first process exits. Only the libraries' launchers die before the save.
    assert last in saved_by_then or by_a_library, output
    return output


def _is_rank(process):
    try:
        return "python" in Path(process.exe()).name and not process.children()
    except psutil.NoSuchProcess:  # the stand-in srun's `sleep`
        return False


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    from tests.support.pairs import write_pairs
    from tests.support.tiny import save_tiny_model

    with tempfile.TemporaryDirectory() as name:
        model, data = save_tiny_model(Path(name, "model"), "qwen2"), write_pairs(Path(name, "pairs.jsonl"))
        for line in sys.argv[1:] or LINES:
            config = tiny_job(model, Path(name, line), data, ENDLESS)
            folder = config.output_dir / ("sft" if line.startswith("run") else "")
            for number, to_rank in product([signal.SIGTERM, signal.SIGUSR1], [False, True][: 1 + (line != "train")]):
                interrupt(LINES[line](saved(config)), folder, number, to_rank)
                target = "a rank" if to_rank else "the first process"
                print(f"{line}: {number.name} to {target}: saved at step {steps_logged(folder)}", flush=True)
