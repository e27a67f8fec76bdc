"""`pvminer_fast.answer_logprobs` against the model's own forward on separate sequences."""

import copy
import gc
import pickle
import random

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from pvminer_fast import UserError, answer_logprobs
from tests.support import plain
from tests.support.families import DELTA_NET, LONG_ROPE
from tests.support.tiny import tiny_model

rng = random.Random(0)
START = rng.choices(range(300), k=20)
PROMPTS = [START, START, [*START, 7, 8], [5], START[:9], START, START]
ANSWERS = [[1, 2, 3], [1, 2, 4, 299], [9], rng.choices(range(300), k=12), START[9:14], [], [1, 2, 3]]
SOFT_PROMPT = peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)


def own_forward(model, prompts, answers):
    pairs = zip(map(np.array, prompts), map(np.array, answers), strict=True)
    empty = torch.zeros(0, device=model.device)
    return [plain.answer_logprobs(model, prompt, answer) if len(answer) else empty for prompt, answer in pairs]


def values_and_gradients(function, model):
    model.zero_grad()
    values = function(model, PROMPTS, ANSWERS)
    joined = torch.cat(values)
    (joined * torch.linspace(-1, 1, len(joined)).to(joined)).sum().backward()
    return values, {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_exact(model, function=answer_logprobs):
    found, wanted = values_and_gradients(function, model), values_and_gradients(own_forward, model)
    assert wanted[1]
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def lora(model, **settings):
    torch.manual_seed(0)
    return plain.with_lora(model, 4, 6, init_lora_weights=False, **settings)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("wrap", [lambda model: model, lora], ids=["plain", "lora"])
def test_values_and_gradients_are_the_models_own(family, wrap, device):
    assert_exact(wrap(tiny_model(family).to(device)))


@pytest.mark.parametrize("settings", [
    {"use_dora": True}, {"modules_to_save": ["lm_head", "embed_tokens"]}, {"targets": ["q_proj", "embed_tokens"]},
], ids=str)  # fmt: skip
def test_pefts_own_layers_run(settings, device):
    assert_exact(lora(tiny_model("llama").to(device), **settings))


def test_a_disabled_adapter_gives_the_base_model():
    base = tiny_model("llama")
    model = lora(copy.deepcopy(base), modules_to_save=["lm_head"])
    model.lm_head.weight.data += 0.1 * torch.randn_like(base.lm_head.weight)
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(answer_logprobs(model, PROMPTS, ANSWERS), own_forward(base, PROMPTS, ANSWERS))


def test_through_the_triton_kernels(device):
    assert_exact(lora(tiny_model("qwen3").to(device)), lambda *given: answer_logprobs(*given, backend="triton"))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("attention", "recurrent"), [("sdpa", False), ("eager", False), ("sdpa", True)])
def test_layers_that_run_again_in_backward_run_on_their_own_tree(reentrant, attention, recurrent):
    model = (tiny_model("qwen3_5_text", **copy.deepcopy(DELTA_NET)) if recurrent else tiny_model("qwen2")).train()
    model.set_attn_implementation(attention)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def in_three_calls(model, prompts, answers):
        first, second = answer_logprobs(model, prompts[:3], answers[:3]), own_forward(model, prompts[3:4], answers[3:4])
        gc.collect()
        return first + second + answer_logprobs(model, prompts[4:], answers[4:])

    assert_exact(model, in_three_calls)
    gc.collect()
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_model_is_left_as_it_was_even_after_an_error():
    model, ids = tiny_model("llama", attention_dropout=0.1).eval(), torch.tensor([START])
    before = model.generate(ids, max_new_tokens=5)
    held = answer_logprobs(model, PROMPTS, ANSWERS)
    with pytest.raises(UserError, match="dropout"):
        answer_logprobs(model.train(), PROMPTS, ANSWERS)
    assert torch.equal(model.eval().generate(ids, max_new_tokens=5), before)
    assert all(module.config is model.config for module in model.modules() if hasattr(module, "config"))
    gc.collect()
    assert held and not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(pickle.loads(pickle.dumps(model)).generate(ids, max_new_tokens=5), before)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_gives_fp32_results_as_near_to_the_truth_as_the_models_own(autocast):
    model = lora(tiny_model("llama"))
    truth = torch.cat(own_forward(model, PROMPTS, ANSWERS))
    model = model if autocast else lora(tiny_model("llama").bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = (torch.cat(function(model, PROMPTS, ANSWERS)) for function in (answer_logprobs, own_forward))
    ours.sum().backward()
    assert ours.dtype == torch.float32
    assert (ours - truth).norm() < 2 * (theirs - truth).norm()


def test_longrope_is_exact_up_to_its_first_length_and_refused_past_it():
    model = tiny_model("phi3", pad_token_id=0, rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=23)
    assert_exact(model)
    with pytest.raises(UserError, match="over 23 tokens"):
        answer_logprobs(model, [START], [[1, 2, 3, 4, 5]])


def test_a_cap_on_the_logits():
    assert_exact(tiny_model("gemma3_text", final_logit_softcapping=0.5))


def test_a_sliding_window_in_some_layers():
    assert_exact(tiny_model("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1))


class Scaled(LlamaForCausalLM):
    def forward(self, *arguments, **keywords):
        return 2 * super().forward(*arguments, **keywords).logits


@pytest.mark.parametrize(("make", "cause"), [
    (lambda: tiny_model("olmo2"), "`olmo2` architecture"),
    (lambda: tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "RoPE"),
    (lambda: lora(tiny_model("llama"), lora_dropout=0.1).train(), "dropout"),
    (lambda: lora(tiny_model("llama"), targets=["lm_head"]), "plain `lm_head`"),
    (lambda: lora(tiny_model("llama"), alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "activated"),
    (lambda: peft.get_peft_model(tiny_model("llama"), SOFT_PROMPT), "only LoRA"),
    (lambda: torch.nn.DataParallel(tiny_model("llama")), "DataParallel"),
    (lambda: Scaled(tiny_model("llama").config), "forward of its own"),
    (lambda: tiny_model("llama").model, "LlamaForCausalLM"),
])  # fmt: skip
def test_what_would_not_be_exact_is_refused(make, cause):
    with pytest.raises(UserError, match=cause):
        answer_logprobs(make(), PROMPTS, ANSWERS)


@pytest.mark.parametrize(("prompts", "answers", "cause"), [
    ([[1]], [], "a prompt for each"), ([[]], [[1]], "Prompt 0 is empty"), ([[1]], [[-100]], "token ids"),
    ([[1]], [[10**6]], "token ids"), (["text"], ["text"], "token ids"), ([1], [2], "token ids"),
])  # fmt: skip
def test_bad_ids_are_refused(tiny_qwen, prompts, answers, cause):
    with pytest.raises(UserError, match=cause):
        answer_logprobs(AutoModelForCausalLM.from_pretrained(tiny_qwen), prompts, answers)


def test_nothing_to_score_gives_nothing():
    model = tiny_model("llama")
    assert answer_logprobs(model, [], []) == []
    assert [len(one) for one in answer_logprobs(model, [torch.tensor([1, 2])], [[]])] == [0]
