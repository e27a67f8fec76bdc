import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from pvminer_fast.annotations.tables import resolve
from tests.annotations.support import MARKER, read_jsonl, write_jsonl
from tests.support.launch import environment, free_port


@pytest.fixture(scope="session")
def finished(tiny_qwen, tmp_path_factory):
    """A whole run through the command line, trained on two CPU ranks, with a marker in every message."""
    folder = tmp_path_factory.mktemp("run")
    rows = [row | {"text": f"{row['text']} <b>{MARKER}</b>"} for row in read_jsonl(resolve("sample"))[:16]]
    settings = {
        "model": str(tiny_qwen),
        "output_dir": "out",
        "data": {"train": "train.jsonl", "test": "test.jsonl", "group_by": "patient", "template": "Label: {{ text }}"},
        "training": {"max_steps": 2, "examples_per_step": 3, "precision": "fp32", "saved_adapters": 1},
        "sft": {"max_steps": 3, "saved_adapters": 2},
        "objective": "pvminer",
        "predict": {"max_new_tokens": 6, "samples": None},
        "launcher": f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port {free_port()}",
    }
    write_jsonl(folder / "train.jsonl", rows[:12])
    write_jsonl(folder / "test.jsonl", rows[12:])
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-m", "pvminer_fast", "run", "--config", "config.yaml"]
    done = subprocess.run(command, cwd=folder, env=environment(CUDA_VISIBLE_DEVICES=""), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, out=Path(folder / "out"), log=done.stdout + done.stderr)


@pytest.fixture
def small(tiny_qwen, tmp_path):
    """The settings of a whole run without a launcher, with two adapters in each stage."""
    return {
        "model": str(tiny_qwen),
        "output_dir": str(tmp_path / "out"),
        "data": {
            "train": str(write_jsonl(tmp_path / "messages.jsonl", read_jsonl(resolve("sample"))[:10])),
            "template": "Label: {{ text }}",
        },
        "training": {"max_steps": 2, "examples_per_step": 2, "precision": "fp32", "saved_adapters": 2},
        "objective": "pvminer",
        "predict": {"max_new_tokens": 3},
    }
