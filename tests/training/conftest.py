import itertools

import pytest

from pvminer_fast.config import Config
from pvminer_fast.schema import merge
from tests.support.pairs import write_pairs


@pytest.fixture
def job(tiny_qwen, tmp_path):
    """Makes the config of a six-step job on a tiny model."""
    numbers = itertools.count()

    def make(examples=None, output="out", **settings):
        data = write_pairs(tmp_path / f"pairs{next(numbers)}.jsonl", examples)
        base = {
            "model": str(tiny_qwen),
            "output_dir": tmp_path / output,
            "data": {"train": data, "validation": data},
            "lora": {"rank": 4, "alpha": 6},
            "training": {"epochs": 2, "examples_per_step": 2, "learning_rate": 3e-3, "precision": "fp32"},
        }
        return Config.model_validate(merge(base, settings))

    return make
