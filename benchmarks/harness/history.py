"""The code of an earlier commit of this project, for a process of its own to import."""

import os
import subprocess
from pathlib import Path

from benchmarks.harness.runner import ROOT


def importing(folder: Path) -> dict[str, str]:
    """The environment of a process that imports the project from there."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(folder / "kernels")])}


def unpack(commit: str, folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "pvminer_fast", "kernels", "benchmarks"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
