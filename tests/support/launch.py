"""Starting programs as users do."""

import os
import socket
import subprocess
import sys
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


def start_ranks(count, *arguments):
    """One process a rank on the CPU, with the variables that srun sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_STEP_NUM_TASKS": str(count)}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment(**shared, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), CUDA_VISIBLE_DEVICES=""),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]


def finish(processes, timeout=400):
    """Each process's status, and all their output."""
    try:
        output = "".join(process.communicate(timeout=timeout)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], output
