import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from pvminer_fast.annotations.tables import resolve
from tests.annotations.support import MARKER, read_jsonl, write_jsonl
from tests.support import forked


@pytest.fixture(scope="session")
def finished(tiny_qwen, tmp_path_factory):
    """A whole run through the command line, with a marker in every message."""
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
    }
    write_jsonl(folder / "train.jsonl", rows[:12])
    write_jsonl(folder / "test.jsonl", rows[12:])
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    statuses, log = forked.run("run", "--config", "config.yaml", prepare=partial(os.chdir, folder))
    assert statuses == [0], log
    return SimpleNamespace(folder=folder, out=Path(folder / "out"), log=log)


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
