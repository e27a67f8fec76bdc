import pytest

from pvminer_kernels import backend


@pytest.fixture
def short_runs(monkeypatch):
    """Small tensors then take several runs of rows, the last one short."""
    monkeypatch.setattr(backend, "CPU_RUN", 200)
    monkeypatch.setattr(backend, "GPU_RUN", 200)
