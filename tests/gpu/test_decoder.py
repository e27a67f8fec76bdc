"""The decoder as a GPU runs it: Triton kernels, CUDA graphs, and two passes in flight."""

import pytest
import torch

from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.models.kernel_choice import decoding_checks
from pvminer_fast.models.named import MODELS
from pvminer_kernels.probe import Probe
from tests.support.decoding import answers, drafter_for, generate, request
from tests.support.tiny import tiny_model


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_at_real_shapes(device, name):
    for check, run in decoding_checks(Probe(device, torch.bfloat16), MODELS[name]).items():
        assert (outcome := run()).passed, (check, outcome)


def test_replayed_passes_equal_generate_with_no_hidden_wait_and_no_growth(device):
    model, instruction = tiny_model("qwen2", tie_word_embeddings=False).to(device).eval(), list(range(200))
    wanted = [[generate(model, [*instruction, at], 20, ())] for at in range(0, 100, 10)]
    decoder, peaks = Decoder(model, 80, drafter=drafter_for(ids for [(ids, _)] in wanted)), []
    decoder.drafter.learn = lambda symbols: None  # so that every round has passes of the same sizes
    for round_ in range(4):
        torch.cuda.set_sync_debug_mode("error" if round_ > 1 else "default")  # recording a graph waits
        try:
            assert answers(decoder, (request(at, instruction, [at], 20) for at in range(100)))[::10] == wanted
        finally:
            torch.cuda.set_sync_debug_mode("default")
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] == peaks[3]
    assert all(size.graph for size in decoder._passes._sizes.values())
