import json
import random
import shutil
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference import decoding
from pvminer_fast.inference.decoding import Decoder, Row
from pvminer_fast.inference.local import LocalModel
from tests.support.tiny import save_tiny_model

PROMPTER = Prompter(Codebook.load("pv-miner"), "Label the message that the patient sent. " * 12 + "{{ text }}", "Hi.")
SETTINGS = PredictConfig(max_new_tokens=12, batch_size=3, precision="fp32")
STOPS = range(10, 40)  # so many that rows finish at different steps


def generate(model, ids, limit, stops):
    ids = torch.tensor([ids], device=model.device)
    settings = {"do_sample": False, "max_new_tokens": limit, "eos_token_id": list(stops), "pad_token_id": 0}
    reply = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()
    return (reply[:-1], True) if reply[-1] in stops else (reply, False)


@pytest.mark.parametrize("family", ["qwen2", "llama", "qwen3", "mistral"])
def test_decoding_equals_generate(tmp_path, monkeypatch, device, family):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, family, tie_word_embeddings=False)).to(
        device
    )
    rng = random.Random(0)
    rests = [rng.choices(range(300), k=rng.randint(1, 40)) for _ in range(11)]
    limits = [90, *rng.choices(range(1, 25), k=10)]
    instructions = [rng.choices(range(300), k=length) for length in (50, 0)]
    expected = [
        [generate(model, start + r, n, STOPS) for r, n in zip(rests, limits, strict=True)] for start in instructions
    ]
    assert {stopped for _, stopped in expected[0]} == {True, False}
    # As shipped; one row at a time; and prompts fed in pieces, the long ones in a smaller batch.
    for size, scores, width in ((4, 1 << 22, 2048), (1, 1 << 22, 2048), (8, 2000, 16)):
        monkeypatch.setattr(decoding, "_SCORES_PER_HEAD", scores)
        monkeypatch.setattr(decoding, "_TOKENS_PER_ROW", width)
        decoder = Decoder(model, STOPS, size)
        for instruction, wanted in zip(instructions, expected, strict=True):
            rows = decoder.decode(instruction, [Row(at, list(rests[at]), limits[at]) for at in range(len(rests))])
            assert [(row.answer, row.stopped) for row in sorted(rows, key=lambda row: row.index)] == wanted


def test_the_instruction_is_computed_once_and_finished_rows_cost_nothing(tiny_qwen):
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_qwen), []
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].numel()))
    limits = [1, 2, 100, 3, 5]
    list(Decoder(model, (), 2).decode([7] * 200, [Row(at, [at] * 10, limit) for at, limit in enumerate(limits)]))
    assert sum(seen) == 200 + sum(10 + limit - 1 for limit in limits)


def test_an_adapter_predicts_as_peft_does_whatever_the_generation_config_says(tiny_qwen, sft_adapter, tmp_path):
    from peft import PeftModel

    base, adapter = shutil.copytree(tiny_qwen, tmp_path / "base"), shutil.copytree(sft_adapter, tmp_path / "adapter")
    stops = [2, *STOPS]
    (base / "generation_config.json").write_text(
        json.dumps({"eos_token_id": stops, "repetition_penalty": 9, "do_sample": True})
    )
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    messages, tokenizer = read_messages("sample", None)[:7], ChatTokenizer.load(str(base)).tokenizer
    found = dict(LocalModel(str(adapter), SETTINGS).replies(messages, PROMPTER))

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_qwen), sft_adapter)
    for index, message in enumerate(messages):
        ids = tokenizer.apply_chat_template(list(PROMPTER.chat(message)), add_generation_prompt=True)["input_ids"]
        reply, stopped = generate(model, ids, SETTINGS.max_new_tokens, stops)
        assert found[index][:2] == (tokenizer.decode(reply), not stopped)


def test_a_prompt_past_the_context_is_refused_by_id_or_counted_as_cut_off(tmp_path):
    model = str(save_tiny_model(tmp_path, "mistral", sliding_window=70))
    messages, prompter = read_messages("sample", None)[:7:6], Prompter(PROMPTER.codebook, "{{ text }}")
    with pytest.raises(UserError, match=r"1 prompt\(s\) fill the model's 70 tokens, the first being m001"):
        list(islice(LocalModel(model, SETTINGS).replies(messages, prompter), 1))
    replies = dict(LocalModel(model, SETTINGS, skip_too_long=True).replies(messages, prompter))
    assert replies[0] == ("", True, {})
    assert replies[1].output


def test_other_weights_or_settings_have_another_identity(tiny_qwen, tiny_llama, sft_adapter, tmp_path):
    models = [LocalModel(str(folder)) for folder in (tiny_qwen, tiny_llama, sft_adapter)]
    assert len({model.identity() for model in [*models, LocalModel(str(tiny_qwen), SETTINGS)]}) == 4
    copy = LocalModel(str(shutil.copytree(tiny_qwen, tmp_path / "copy")), PredictConfig(batch_size=1))
    assert copy.identity() == models[0].identity()


def test_bf16_chooses_tokens_that_fp32_finds_best_or_nearly(tiny_llama, device):
    exact, rounded = (
        AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=dtype).to(device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    instruction, rests = list(range(100, 200)), [list(range(length)) for length in (1, 9, 30)]
    for row in Decoder(rounded, (), 4).decode(instruction, [Row(at, list(rest), 20) for at, rest in enumerate(rests)]):
        ids = torch.tensor(instruction + rests[row.index] + row.answer, device=device)
        logits = exact(ids[None, :-1]).logits[0, -20:]
        assert (logits.amax(1) - logits.gather(1, ids[-20:, None])[:, 0]).max() < 0.1
