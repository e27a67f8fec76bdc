"""Kill jobs at seeded random moments, run them again, and compare them with an unbroken run bit for bit.

    python -m tests.training.kills [SEED]

It makes 20 kills on one rank and 20 on two, in a few minutes of a CPU. A moment is a line of our code, drawn within
each phase in turn, so that short phases get their share. Half of the kills come a little later, which lets them land
inside a library's write.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from itertools import cycle
from multiprocessing.connection import wait
from pathlib import Path

import pvminer_fast
from tests.support import forked, launch
from tests.support.jobs import lines, saved, tiny_job

PHASES = {  # by the function that runs it
    "run_job": "start",
    "score_reference": "reference pass",
    "_train": "step",
    "validate": "validation",
    "save_checkpoint": "checkpoint",
    "prune_checkpoints": "pruning",
    "save_output": "final save",
}
TRACED = (str(Path(pvminer_fast.__file__).parent), shutil.__file__)
TRAINING = {"save_every": 2, "keep_checkpoints": 1, "tokens_per_micro_batch": 400}
JOBS = {"lora": {"training": TRAINING}, "all-weights": {"lora": None, "training": TRAINING | {"shard_weights": True}}}


class Tracer:
    """Writes the phase of each line that `rank` runs to `trail`, and kills it `delay` seconds after line `fatal`."""

    def __init__(self, trail=None, rank=0, fatal=None, delay=0):
        self.trail, self.rank, self.fatal, self.delay = trail, rank, fatal, delay
        self.phases, self.lines = [], 0

    def install(self):
        from pvminer_fast.training import trainer

        trainer.PASS_EXAMPLES["cpu"] = 2  # so that the reference pass can be left half done
        if self.trail and os.environ["SLURM_PROCID"] == str(self.rank):
            self.file = self.trail.open("wb", buffering=0)
            sys.settrace(self.trace)

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        phase = PHASES.get(frame.f_code.co_name)
        if phase and event == "call":
            inner = {("step", "final save"): "adapter save", ("start", "pruning"): "start"}
            self.phases.append(inner.get((*self.phases[-1:], phase), phase))
        elif phase and event == "return":
            self.phases.pop()
        elif self.phases and event == "line":
            self.file.write(f"{self.phases[-1]}\n".encode())
            if self.lines == self.fatal:
                die = partial(os.kill, os.getpid(), signal.SIGKILL)
                threading.Timer(self.delay, die).start() if self.delay else die()
            self.lines += 1
        return self.trace


def outcome(config):
    """All that a job leaves, but for clocks, memory and the names of files that are drawn anew."""
    folder = config.output_dir
    logs = [
        {key: value for key, value in line.items() if key not in ("step_seconds", "peak_memory_gib")}
        for name in ("metrics", "validation")
        for line in lines(config, name)
    ]
    paths = (path.relative_to(folder) for path in folder.rglob("*"))
    files = {
        str(path): path.suffix == ".safetensors" and (folder / path).read_bytes()
        for path in paths
        if path.parts[0] not in ("reference", "tensorboard")
    }
    return logs, files


def campaign(model, data, folder, ranks, kills, seed, jobs=JOBS, phases=None):
    """Return how many kills landed in each phase."""
    rng, landed, trail = random.Random(seed), Counter(), folder / "trail"

    def start(config, *kill):
        return forked.start("train", "--config", saved(config), ranks=ranks, prepare=Tracer(*kill).install)

    def complete(config, *kill):
        statuses, output = launch.finish(start(config, *kill))
        assert statuses == [0] * ranks, output
        return outcome(config)

    for name, settings in jobs.items():
        unbroken = partial(tiny_job, model, data=data, settings=settings)
        moments = {}
        for rank in range(ranks):
            wanted = complete(unbroken(folder / f"{name}-{ranks}-traced-{rank}"), trail, rank)
            for line, phase in enumerate(trail.read_text().splitlines()):
                moments.setdefault(phase, {}).setdefault(rank, []).append(line)
        turns, goal = cycle(phases or sorted(moments)), landed.total() + kills // len(jobs)
        while landed.total() < goal:
            config = unbroken(Path(tempfile.mkdtemp(dir=folder)))
            rank, among = rng.choice(list(moments[next(turns)].items()))
            kill = rank, rng.choice(among), rng.choice([0, rng.uniform(0, 1e-3)])
            processes = start(config, trail, *kill)
            wait([processes[rank].sentinel])
            if rng.random() < 0.5:  # otherwise the other rank must end by itself
                for process in processes:
                    process.kill()
            statuses, output = launch.finish(processes, timeout=120)
            assert statuses[rank] in (0, -signal.SIGKILL), output
            landed.update(trail.read_text().splitlines()[-1:] if statuses[rank] else [])
            assert complete(config) == wanted, (name, kill)
    return landed


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    from tests.support.pairs import write_pairs
    from tests.support.tiny import save_tiny_model

    with tempfile.TemporaryDirectory() as name:
        inputs = save_tiny_model(Path(name, "model"), "qwen2"), write_pairs(Path(name, "pairs.jsonl")), Path(name)
        for count in (1, 2):
            found = campaign(*inputs, count, 20, seed=int(sys.argv[1]) if sys.argv[1:] else 0)
            print(f"{count} rank(s): {found.total()} kills, all resumed exactly: {dict(found)}", flush=True)
