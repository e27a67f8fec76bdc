import itertools

import pytest

from tests.support.jobs import tiny_job
from tests.support.pairs import write_pairs


@pytest.fixture
def job(tiny_qwen, tmp_path):
    """Makes the config of a six-step job on a tiny model."""
    numbers = itertools.count()

    def make(examples=None, output="out", **settings):
        data = write_pairs(tmp_path / f"pairs{next(numbers)}.jsonl", examples)
        return tiny_job(tiny_qwen, tmp_path / output, data, settings)

    return make
