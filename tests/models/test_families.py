"""Each family in training, prediction and export, against transformers' own forward. Rows outrun every window."""

import json
import re
import shutil
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Mxfp4Config

from pvminer_fast import answer_logprobs
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.models import families
from pvminer_fast.models.source import read_json
from pvminer_fast.training import ranks, train
from pvminer_fast.training.export import export
from tests.batching.test_logprobs import assert_exact as assert_same_logprobs
from tests.support import forked, lockstep, pairs
from tests.support.decoding import generate
from tests.support.families import DELTA_NET, FAMILIES, save_family
from tests.support.jobs import tiny_job
from tests.support.marks import slow
from tests.support.tiny import load_whole, tiny_model

SHORT = {"objective": {"name": "sft"}, "training": {"max_steps": 2, "examples_per_step": 2}}
TWINS = {"gemma3_text", "gemma4_unified_text", "ministral3", "mistral", "qwen3"}  # nearly another of the families
PROMPTER = Prompter(Codebook.load("pv-miner"), "Label the message that the patient sent. " * 3 + "{{ text }}")


@pytest.fixture
def folder(tmp_path_factory, family):
    return save_family(tmp_path_factory.getbasetemp(), family)


def assert_exact(result):
    assert max(result[name] for name in ("loss", "gradient", "norm", "validation")) < 1e-4, result


def compare_on_ranks(path, folders):
    results = {}
    with ranks.process_group():
        for at, (family, model) in enumerate(folders.items()):  # they take turns at LoRA and at recomputing
            training = SHORT["training"] | {"shard_weights": True, "recompute": at % 4 < 2}
            settings = SHORT | {"model": str(model), "training": training} | ({"lora": None} if at % 2 else {})
            results[family] = lockstep.compare(settings)
        ranks.on_first(lambda: path.write_text(json.dumps(results)))
    sys.exit()


@pytest.mark.skipif(torch.cuda.is_available(), reason="starts ranks on the CPU")
def test_two_ranks_that_shard_the_weights_and_split_the_instruction(tmp_path_factory, tmp_path):
    folders = {family: save_family(tmp_path_factory.getbasetemp(), family) for family in FAMILIES}
    statuses, output = forked.run(ranks=2, prepare=partial(compare_on_ranks, tmp_path / "out", folders))
    assert statuses == [0, 0], output
    results = json.loads((tmp_path / "out").read_text())
    assert len(results) == len(FAMILIES)
    for name, result in results.items():
        assert_exact(result | {"name": name})
        assert result["tokens"] < 1.1 and result["share_held"] < 0.51


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", slow("gemma2"), slow("phi3")])
def test_through_the_triton_kernels(one_rank, folder):
    """The other families call the kernels as one of these does."""
    training = {"kernels": "triton", "max_steps": 2, "examples_per_step": 1}
    assert_exact(lockstep.compare(SHORT | {"model": str(folder), "instructions": [""], "training": training}))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_micro_batches_that_share_borrowed_keys_or_a_recurrence(one_rank, folder):
    training = SHORT["training"] | {"tokens_per_micro_batch": 1, "share_instruction": True}
    result = lockstep.compare({"model": str(folder), "training": training})
    assert_exact(result)
    assert result["micro_batches"] == 2 and result["tokens"] < 1.1


@pytest.mark.parametrize("family", FAMILIES)
def test_answer_logprobs_with_all_weights(folder):
    assert_same_logprobs(load_whole(folder))


def logits(model):
    return model(torch.arange(3, 40, device=model.device)[None]).logits


@pytest.mark.parametrize("family", [slow(name) if name in TWINS else name for name in FAMILIES])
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


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_text", "gpt_oss", "mistral3", "qwen3_5", "qwen3_moe"])
def test_training_all_weights_saves_them_as_the_base_has_them_and_keeps_its_vision_side(one_rank, folder, tmp_path):
    settings = {"lora": None, "data": {"validation": None}, "training": {"max_steps": 1}}
    result = train(tiny_job(folder, tmp_path / "out", pairs.write_pairs(tmp_path / "pairs.jsonl"), settings))
    assert load_file(result / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    base, after = load_whole(folder), load_whole(result).state_dict()
    changed = {name for name, before in base.state_dict().items() if not before.equal(after[name])}
    weights = dict(base.named_parameters(remove_duplicate=False))
    assert changed == {name for name in weights if not re.search("vision|visual|projector", name)}


def test_editing_a_message_changes_no_other_ones_log_probs_in_a_recurrent_model():
    model, start = tiny_model("qwen3_5_text", **deepcopy(DELTA_NET)), list(range(5, 105))
    before, after = (
        answer_logprobs(model, [[*start, 7, 7], [*start, 8, edited], [*start, 9, 9]], [[1, 2, 3]] * 3)
        for edited in (4, 6)
    )
    assert [first.equal(second) for first, second in zip(before, after, strict=True)] == [True, False, True]


def test_gpt_oss_trains_and_exports_from_mxfp4(one_rank, tmp_path_factory, tmp_path):
    folder = shutil.copytree(save_family(tmp_path_factory.getbasetemp(), "gpt_oss"), tmp_path / "base")
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        size, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        weights[f"{name}_blocks"] = torch.randint(256, (*size, 16), **options)
        weights[f"{name}_scales"] = torch.randint(122, 125, size, **options)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    method = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | {"quantization_config": method}))
    settings = {"data": {"validation": None}, "training": {"max_steps": 2, "learning_rate": 0.05}}
    adapter = train(tiny_job(folder, tmp_path / "out", pairs.write_pairs(tmp_path / "pairs.jsonl"), settings))
    export(str(adapter), tmp_path / "export", "fp32")
    base, merged = (
        load_whole(each, quantization_config=Mxfp4Config(dequantize=True)).float()
        for each in (folder, tmp_path / "export")
    )
    plain = logits(base)
    torch.testing.assert_close(
        logits(merged), logits(peft.PeftModel.from_pretrained(base, adapter)), rtol=1e-4, atol=1e-4
    )
    assert (logits(merged) - plain).abs().max() > 0.1
    assert load_file(tmp_path / "export" / "model.safetensors").keys() == weights.keys()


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
