"""The private names of PyTorch and transformers that we use still do what we take them to do."""

from pathlib import Path

import pytest
import torch
from transformers import AttentionInterface

from pvminer_fast.models.transformers_private import with_attention
from pvminer_kernels.torch_private import assert_on_device, cpu_attention, cpu_has_bf16
from tests.support.tiny import tiny_model


def test_an_assertion_on_the_device_raises_its_message():
    assert_on_device(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="out of bounds"):
        assert_on_device(torch.tensor(False), "out of bounds")


def test_the_cpus_attention_gives_its_log_sum_exp_and_is_causal_from_the_first_key():
    query, (key, value) = torch.randn(1, 2, 3, 8), torch.randn(2, 1, 1, 5, 8)
    scores = (0.5 * query @ key.mT).masked_fill(torch.ones(3, 5).triu(1).bool(), -torch.inf)
    wanted = scores.softmax(-1) @ value, scores.logsumexp(-1)
    torch.testing.assert_close(cpu_attention(query, key, value, 0.5, causal=True), wanted)


def test_bf16_is_what_the_kernel_says_of_the_cpu():
    assert cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_a_changed_copy_of_the_config_selects_the_attention_for_its_holder_alone():
    model, called = tiny_model("llama"), []
    AttentionInterface.register("spy", lambda module, query, *_, **__: called.append(module) or (query, None))
    attention = model.model.layers[1].self_attn
    attention.config = with_attention(model.config, "spy")
    model(torch.tensor([[1, 2]]))
    assert called == [attention]
