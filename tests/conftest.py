import gc
import os

import pytest
import torch

from tests.support import interpreter

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)  # the models are tiny, and tests run side by side
    interpreter.quicken()


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Each job ends with garbage collections, which would otherwise go through all that the libraries hold."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture
def probed_anew(monkeypatch):
    """For a test that breaks a kernel, which this process may have seen pass."""
    monkeypatch.setattr("pvminer_fast.models.kernel_choice._passed", set())


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """A folder with a two-layer Qwen2 (tied head, biases, no BOS) and its tokenizer."""
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("qwen"), "qwen2")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a two-layer Llama (untied head, BOS, no PAD, a dated template) and its tokenizer."""
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def one_rank():
    """A process group of this process alone."""
    from pvminer_fast.training.ranks import process_group

    with process_group():
        yield


@pytest.fixture(scope="session")
def sft_adapter(tiny_qwen, tmp_path_factory):
    """An adapter on `tiny_qwen` that PEFT wrote, with B not 0."""
    from transformers import AutoModelForCausalLM

    from tests.support.plain import with_lora

    folder = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    with_lora(AutoModelForCausalLM.from_pretrained(tiny_qwen), 4, 6, init_lora_weights=False).save_pretrained(folder)
    return folder
