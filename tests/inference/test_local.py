import json
import shutil
from itertools import islice

import pytest
from transformers import AutoModelForCausalLM

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.replier import Replier
from pvminer_fast.models import merging
from pvminer_fast.models.source import ModelSource
from pvminer_kernels import paged_attention, probe
from tests.models.test_adapters import make_adapter
from tests.support.decoding import generate
from tests.support.tiny import save_tiny_model

PROMPTER = Prompter(Codebook.load("pv-miner"), "Label the message that the patient sent. " * 12 + "{{ text }}", "Hi.")
SETTINGS = PredictConfig(max_new_tokens=12, batch_size=3, precision="fp32")
STOPS = range(10, 40)  # so many that rows finish at different steps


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
    model = str(save_tiny_model(tmp_path, "mistral", max_position_embeddings=70))
    messages, prompter = read_messages("sample", None)[:7:6], Prompter(PROMPTER.codebook, "{{ text }}")
    with pytest.raises(UserError, match=r"1 prompt\(s\) fill the model's 70 tokens, the first being m001"):
        list(islice(LocalModel(model, SETTINGS).replies(messages, prompter), 1))
    replies = dict(LocalModel(model, SETTINGS, skip_too_long=True).replies(messages, prompter))
    assert replies[0][:3] == ("", True, {})
    assert replies[1].output


def test_other_weights_or_settings_have_another_identity(tiny_qwen, tiny_llama, sft_adapter, tmp_path):
    models = [LocalModel(str(folder)) for folder in (tiny_qwen, tiny_llama, sft_adapter)]
    assert len({model.identity() for model in [*models, LocalModel(str(tiny_qwen), SETTINGS)]}) == 4
    copy = LocalModel(str(shutil.copytree(tiny_qwen, tmp_path / "copy")), PredictConfig(batch_size=1))
    assert copy.identity() == models[0].identity()


def test_adapters_take_turns_on_one_load_of_their_base(tiny_qwen, tiny_llama, sft_adapter, tmp_path, monkeypatch):
    make_adapter(tiny_qwen, tmp_path / "few", targets=["v_proj"])
    make_adapter(tiny_qwen, tmp_path / "head", modules_to_save=["lm_head"])
    folders = (
        sft_adapter,
        tmp_path / "few",
        tiny_qwen,
        sft_adapter,
        sft_adapter,
        tmp_path / "head",
        tiny_qwen,
        tiny_llama,
    )
    sources, messages = [ModelSource.resolve(str(folder)) for folder in folders], read_messages("sample", None)[:2]
    wanted = [dict(Replier(SETTINGS).replies(source, messages, PROMPTER)) for source in sources]
    assert len({replies[0].output for replies in wanted}) == 5
    replier, loads, load = Replier(SETTINGS), [], merging.load_base
    monkeypatch.setattr(merging, "load_base", lambda source, *rest: loads.append(source) or load(source, *rest))
    assert [dict(replier.replies(source, messages, PROMPTER)) for source in sources] == wanted
    assert loads == [sources[0], *sources[5:]]


def test_a_kernel_that_fails_its_probe_stops_prediction(tiny_qwen, monkeypatch, probed_anew):
    messages, settings = read_messages("sample", None)[6:7], SETTINGS.model_copy(update={"max_new_tokens": 3})
    source, triton = ModelSource.resolve(str(tiny_qwen)), settings.model_copy(update={"kernels": "triton"})
    with monkeypatch.context() as patch:
        patch.setattr(probe, "paged_attention", lambda *given, **named: 1.001 * paged_attention(*given, **named))
        with pytest.raises(UserError, match="decoding attention kernel failed its start-up probe"):
            dict(Replier(triton).replies(source, messages, PROMPTER))
    ours, plain = (dict(Replier(one).replies(source, messages, PROMPTER)) for one in (triton, settings))
    assert ours == plain
