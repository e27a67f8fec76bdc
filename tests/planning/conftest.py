import json

import pytest

from pvminer_fast.cli import main


@pytest.fixture
def plan(capsys):
    """Run `plan --json`, and return its answer, or the message that it stopped with."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["plan", "--json", *map(str, arguments)])
        printed = capsys.readouterr().out
        return stop.value.code or json.loads(printed)

    return run


@pytest.fixture
def user_config(tmp_path, tiny_qwen):
    """A config for a tiny model and the shipped sample."""
    path = tmp_path / "mine.yaml"
    values = {
        "model": str(tiny_qwen),
        "output_dir": str(tmp_path / "run"),
        "data": {"train": "sample"},
        "objective": {"name": "pvminer", "gate_weight": 0, "weights": {"scaffold": 1}},
        "training": {"examples_per_step": 8},
    }
    path.write_text(json.dumps(values))
    return path
