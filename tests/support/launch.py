"""Starting programs as users do."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(**changes):
    """Without the rank variables that training in this process has set."""
    return {
        key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    } | changes


def rank_variables(count):
    """For each rank on the CPU, what srun sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_STEP_NUM_TASKS": str(count)}
    return [
        shared | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "CUDA_VISIBLE_DEVICES": ""}
        for rank in range(count)
    ]


def start(*command, cwd=ROOT, **variables):
    """In a process group of its own, with this environment's programs on the path."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.Popen(
        list(map(str, command)),
        env=environment(**{"PATH": path} | variables),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(process, ready):
    while not ready():
        assert process.poll() is None, finish([process])
        time.sleep(0.01)


def finish(processes, timeout=400):
    """Each process's status, and all their output."""
    try:
        output = "".join(process.communicate(timeout=timeout)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], output
