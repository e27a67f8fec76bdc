import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU: the interpreter has no bf16, and real shapes are too slow in it")
    yield
    torch.cuda.empty_cache()
