"""Running the script that `plan` writes, with shell scripts in place of `srun` and `scontrol`."""

import os
import sys
from pathlib import Path

from tests.support import launch

# With a file `cancelled`, the job has been through scancel. Only `incomplete` then leaves it alone.
SCONTROL = """#!/bin/bash
if [[ $1 == show ]]; then printf '127.0.0.1\\n127.0.0.1\\n'
elif [[ $1 == requeue && ! ($2 == incomplete && -e cancelled) ]]; then echo "REQUEUED"; fi
"""
# Two tasks. As with the real one, USR1 goes on to them, TERM kills them, and the status is their highest.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0
SLURM_PROCID=0 "$@" &
first=$!
SLURM_PROCID=1 "$@" &
second=$!
trap 'kill -USR1 $first $second' USR1
trap 'kill -KILL $first $second' TERM
while kill -0 $first 2>/dev/null || kill -0 $second 2>/dev/null; do sleep 0.1; done
wait $first; one=$?
wait $second; other=$?
exit $((one > other ? one : other))
"""


def submit(script, srun, *arguments, **variables):
    programs = script.parent / "bin"
    programs.mkdir(exist_ok=True)
    for name, text in {"scontrol": SCONTROL, "srun": srun}.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o700)
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables |= {"PATH": path, "SLURM_JOB_ID": str(launch.free_port() % 10_000), "SLURM_JOB_NODELIST": "node[1-2]"}
    return launch.start("bash", script, *arguments, cwd=script.parent, **variables)
