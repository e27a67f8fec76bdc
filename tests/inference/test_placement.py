import pytest
import torch

from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference.placement import WORTH_SHARING, Placement
from pvminer_fast.models import merging
from pvminer_fast.models.source import ModelSource


@pytest.fixture
def choose(tiny_qwen, monkeypatch):
    def choose(workers, gpus, count=WORTH_SHARING + 5, fits=True, visible=None, samples=None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
        monkeypatch.setattr(merging, "fits_one_gpu", lambda *_: fits)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        placement = Placement(workers, PredictConfig(samples=samples))
        environments, messages = placement.choose(ModelSource.resolve(str(tiny_qwen)), iter(range(count)))
        assert list(messages) == list(range(count))
        return [(own.get("CUDA_VISIBLE_DEVICES"), int(own["OMP_NUM_THREADS"])) for own in environments]

    return choose


@pytest.mark.parametrize(
    ("workers", "gpus", "settings", "expected"),
    [
        ("auto", 0, {}, []),
        ("auto", 1, {}, []),
        ("auto", 3, {}, [("0", 4), ("1", 4), ("2", 4)]),
        ("auto", 2, {"visible": "5, GPU-ab"}, [("5", 6), ("GPU-ab", 6)]),
        ("auto", 2, {"fits": False}, []),
        ("auto", 2, {"count": WORTH_SHARING - 1}, []),
        ("auto", 2, {"count": WORTH_SHARING // 8, "samples": 8}, [("0", 6), ("1", 6)]),
        (1, 4, {}, []),
        ("2", 4, {"count": 3, "visible": "7,6,5,4"}, [("7", 6), ("6", 6)]),
        (2, 0, {}, [(None, 6), (None, 6)]),
    ],
)
def test_each_worker_gets_one_gpu_and_its_share_of_the_cores(choose, workers, gpus, settings, expected):
    assert choose(workers, gpus, **settings) == expected


def test_workers_that_cannot_each_have_a_gpu_are_refused(choose):
    with pytest.raises(UserError, match="--workers 3 needs as many GPUs, and 2 can be seen"):
        choose(3, 2)
    with pytest.raises(UserError, match="--workers 2 needs a model that fits one GPU"):
        choose(2, 2, fits=False)


@pytest.mark.parametrize(("gpus", "expected"), [(0, []), (1, [{}]), (2, [{}])])
def test_a_process_that_keeps_off_the_gpus_gives_a_small_job_to_one_worker(tiny_qwen, monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(merging, "fits_one_gpu", lambda *_: True)
    placement = Placement("auto", PredictConfig(), apart=True)
    assert placement.choose(ModelSource.resolve(str(tiny_qwen)), iter(range(3)))[0] == expected
