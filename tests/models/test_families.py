"""Each family in training, prediction and export, against transformers' own forward. Rows outrun every window."""

import json
import sys
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.models import families
from pvminer_fast.models.shapes import NAMED_MODELS, ModelShape
from pvminer_fast.training import ranks, train
from pvminer_fast.training.export import export
from tests.batching.test_logprobs import assert_exact as assert_same_logprobs
from tests.support import forked, lockstep, pairs
from tests.support.decoding import generate
from tests.support.families import FAMILIES, save_family
from tests.support.jobs import tiny_job
from tests.support.tiny import load_whole

SHORT = {"objective": {"name": "sft"}, "training": {"max_steps": 2, "examples_per_step": 2}}
PROMPTER = Prompter(Codebook.load("pv-miner"), "Label the message that the patient sent. " * 3 + "{{ text }}")


@pytest.fixture
def folder(tmp_path_factory, family):
    return save_family(tmp_path_factory.getbasetemp(), family)


def assert_exact(result):
    assert max(result[name] for name in ("loss", "gradient", "norm", "validation")) < 1e-4, result


def compare_on_ranks(path, folders):
    results = {}
    with ranks.process_group():
        for at, (family, model) in enumerate(folders.items()):
            layout = {"shard_weights": True, "recompute": at % 2 == 0}
            for kind, lora in {"lora": {}, "all": {"lora": None}}.items():
                settings = SHORT | lora | {"model": str(model), "training": SHORT["training"] | layout}
                results[f"{family} {kind}"] = lockstep.compare(settings)
        ranks.on_first(lambda: path.write_text(json.dumps(results)))
    sys.exit()


@pytest.mark.skipif(torch.cuda.is_available(), reason="starts ranks on the CPU")
def test_two_ranks_that_shard_the_weights_and_split_the_instruction(tmp_path_factory, tmp_path):
    folders = {family: save_family(tmp_path_factory.getbasetemp(), family) for family in FAMILIES}
    statuses, output = forked.run(ranks=2, prepare=partial(compare_on_ranks, tmp_path / "out", folders))
    assert statuses == [0, 0], output
    results = json.loads((tmp_path / "out").read_text())
    assert len(results) == 2 * len(FAMILIES)
    for name, result in results.items():
        assert_exact(result | {"name": name})
        assert result["tokens"] < 1.1 and result["share_held"] < 0.51


@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])  # the others call the kernels alike
def test_through_the_triton_kernels(one_rank, folder):
    training = {"kernels": "triton", "max_steps": 2, "examples_per_step": 1}
    assert_exact(lockstep.compare(SHORT | {"model": str(folder), "instructions": [""], "training": training}))


@pytest.mark.parametrize("family", FAMILIES)
def test_answer_logprobs_with_all_weights(folder):
    assert_same_logprobs(load_whole(folder))


def logits(model):
    return model(torch.arange(3, 40, device=model.device)[None]).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_loads_in_peft_predicts_as_generate_does_and_exports(one_rank, folder, tmp_path):
    settings = {"data": {"validation": None}, "training": {"max_steps": 2, "learning_rate": 0.05}}
    adapter = train(tiny_job(folder, tmp_path / "out", pairs.write_pairs(tmp_path / "pairs.jsonl"), settings))
    model = peft.PeftModel.from_pretrained(load_whole(folder), adapter)
    assert peft.get_peft_model_state_dict(model).keys() == load_file(adapter / "adapter_model.safetensors").keys()
    assert (logits(model) - logits(load_whole(folder))).abs().max() > 0.1

    chat, messages = ChatTokenizer.load(str(adapter)), read_messages("sample", None)[:2]
    found = dict(
        LocalModel(str(adapter), PredictConfig(max_new_tokens=22, precision="fp32")).replies(messages, PROMPTER)
    )
    for index, message in enumerate(messages):
        ids = chat.tokenizer.apply_chat_template(list(PROMPTER.chat(message)), add_generation_prompt=True)["input_ids"]
        assert found[index].output == chat.tokenizer.decode(generate(model, ids, 22, chat.stop_ids)[0])

    export(str(adapter), tmp_path / "export")
    torch.testing.assert_close(logits(load_whole(tmp_path / "export")), logits(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_training_all_weights_of_a_multimodal_model_keeps_its_vision_side(one_rank, folder, tmp_path):
    settings = {"lora": None, "data": {"validation": None}, "training": {"max_steps": 1}}
    result = train(tiny_job(folder, tmp_path / "out", pairs.write_pairs(tmp_path / "pairs.jsonl"), settings))
    before, after = load_whole(folder).state_dict(), load_whole(result).state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name} != before.keys()


@pytest.mark.parametrize(("family", "fact"), [
    ("granite", {"logit_divisor": None}), ("gemma3_text", {"norm_adds_one": False}),
    ("smollm3", {"logit_divisor": "head_dim"}),
])  # fmt: skip
def test_a_model_that_is_not_as_its_row_says_is_stopped(one_rank, folder, tmp_path, monkeypatch, family, fact):
    monkeypatch.setitem(families.FAMILIES, family, replace(families.FAMILIES[family], **fact))
    with pytest.raises(UserError, match=f"this `{family}` model's log-probs are"):
        lockstep.start({"model": str(folder)})
    if "logit_divisor" in fact:  # prediction replaces the norms only on a GPU
        with pytest.raises(UserError, match="transformers' own forward"):
            list(LocalModel(str(folder)).replies(read_messages("sample", None)[:1], PROMPTER))


def heads(count, key_heads, size=None):
    return {"num_attention_heads": count, "num_key_value_heads": key_heads} | ({"head_dim": size} if size else {})


# Published configs, as far as sizes go. Gemma 3's leave out whatever transformers' defaults give.
REAL = {
    "medgemma-4b": ("gemma3_text", 34, 2560, 10240, {"sliding_window": 1024}),
    "medgemma-27b": (
        "gemma3_text",
        62,
        5376,
        21504,
        heads(32, 16, 128) | {"sliding_window": 1024, "vocab_size": 262_144},
    ),
    "phi-4": ("phi3", 40, 5120, 17920, heads(40, 10) | {"vocab_size": 100_352}),
    "phi-4-mini": ("phi3", 32, 3072, 8192, heads(24, 8) | {"vocab_size": 200_064, "tie_word_embeddings": True}),
    "smollm3-3b": ("smollm3", 36, 2048, 11008, {"num_attention_heads": 16, "vocab_size": 128_256}),
    "olmo-3-7b": ("olmo3", 32, 4096, 11008, heads(32, 32) | {"vocab_size": 100_278}),
    "granite-3.3-8b": ("granite", 40, 4096, 12800, heads(32, 8) | {"vocab_size": 49_159, "tie_word_embeddings": True}),
    "ministral-3-8b": ("ministral3", 34, 4096, 14336, {"num_attention_heads": 32, "vocab_size": 131_072}),
}


@pytest.mark.parametrize("name", REAL)
def test_sizes_read_without_transformers_are_those_that_it_builds(name):
    kind, layers, hidden, mlp, more = REAL[name]
    settings = {"model_type": kind, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp} | more
    shape, config = ModelShape.from_config(settings), AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        assert shape.parameters == model.num_parameters() and shape == ModelShape.from_config(config.to_dict())
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    assert shape.lora_parameters(16) == adapted.get_nb_trainable_parameters()[0]
    assert replace(NAMED_MODELS.get(name, shape), wrapped_in=None) == shape
