"""Frozen weights in NF4, against PEFT on bitsandbytes."""

import json

import peft
import pytest
import torch

from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig, load_config
from pvminer_fast.errors import UserError
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.support import check_supported
from pvminer_fast.models.weights import load_base
from pvminer_fast.training import train
from pvminer_fast.training.export import export
from tests.models.test_families import PROMPTER, assert_exact, logits
from tests.support import lockstep, pairs
from tests.support.decoding import generate
from tests.support.families import save_family
from tests.support.jobs import tiny_job
from tests.support.plain import in_nf4, with_lora
from tests.support.tiny import load_whole, save_tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "pad_token_id": 0}  # whole blocks in each row


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """In 32 bits, and as a checkpoint that is quantised already, in several files."""
    root = tmp_path_factory.mktemp("nf4")
    found = {family: save_tiny_model(root / family, family, **SIZES) for family in ("qwen2", "phi3")}
    in_nf4(found["qwen2"]).save_pretrained(stored := root / "stored", max_shard_size="20KB")
    ChatTokenizer.load(str(found["qwen2"])).tokenizer.save_pretrained(stored)
    return found | {"stored": stored}


@pytest.mark.parametrize(
    ("base", "training"), [("qwen2", {"recompute": True}), ("phi3", {"tokens_per_micro_batch": 1})]
)
def test_gradients_are_those_of_peft_on_bitsandbytes(one_rank, bases, base, training):
    settings = {"model": str(bases[base]), "quantize": "nf4", "training": training | {"max_steps": 2}}
    assert_exact(lockstep.compare(settings))


def test_experts_are_refused(tmp_path_factory):
    with pytest.raises(UserError, match="cannot keep experts in NF4"):
        check_supported(
            ModelSource.resolve(str(save_family(tmp_path_factory.getbasetemp(), "qwen3_moe")), quantize="nf4")
        )


def test_an_adapter_from_elsewhere_on_a_quantised_checkpoint_continues(one_rank, bases, tmp_path):
    with_lora(in_nf4(bases["stored"]), 4, 6, ["q_proj", "up_proj"], init_lora_weights=False).save_pretrained(tmp_path)
    assert_exact(lockstep.compare({"model": str(tmp_path), "training": {"max_steps": 2}}))


@pytest.mark.parametrize("base", ["qwen2", "stored"])
def test_predictions_and_the_export_have_the_weights_that_training_used(one_rank, bases, tmp_path, base):
    data, model = pairs.write_pairs(tmp_path / "pairs.jsonl"), None
    local = LocalModel("", PredictConfig(max_new_tokens=12, precision="fp32"))
    for steps in (1, 3):  # the second adapter takes the place of the first
        settings = {"data": {"validation": None}, "training": {"max_steps": steps, "learning_rate": 0.05}}
        settings |= {"quantize": "nf4"} if base == "qwen2" else {}
        adapter = train(tiny_job(bases[base], tmp_path / f"out{steps}", data, settings))
        model, chat = peft.PeftModel.from_pretrained(in_nf4(bases["qwen2"]), adapter), ChatTokenizer.load(str(adapter))
        local.switch(str(adapter), None, local.settings)
        [message] = read_messages("sample", None)[:1]
        ids = chat.tokenizer.apply_chat_template(list(PROMPTER.chat(message)), add_generation_prompt=True)["input_ids"]
        [(_, reply)] = local.replies([message], PROMPTER)
        assert reply.output == chat.tokenizer.decode(generate(model, ids, 12, chat.stop_ids)[0])
    export(str(adapter), tmp_path / "export")
    torch.testing.assert_close(logits(load_whole(tmp_path / "export")), logits(model), rtol=1e-4, atol=1e-4)
    assert (
        logits(peft.PeftModel.from_pretrained(load_whole(bases["qwen2"]), adapter)) - logits(model)
    ).abs().max() > 0.1
    assert json.loads((tmp_path / "export" / "pvminer.json").read_text())["quantize"] is None


def test_a_multimodal_checkpoint_with_a_block_left_in_16_bits(tmp_path):
    whole = save_tiny_model(tmp_path / "whole", "gemma3", **SIZES)
    model = in_nf4(whole, llm_int8_skip_modules=["model.language_model.layers.1.mlp", "model.vision_tower", "lm_head"])
    model.save_pretrained(stored := tmp_path / "stored")
    ChatTokenizer.load(str(whole)).tokenizer.save_pretrained(stored)
    export(str(stored), tmp_path / "export")
    for ours in (
        load_base(ModelSource.resolve(str(stored)), torch.float32, {"": "cpu"}),
        load_whole(tmp_path / "export"),
    ):
        torch.testing.assert_close(logits(ours), logits(model), rtol=1e-4, atol=1e-4)


def test_a_job_and_its_reference_know_whether_they_are_quantised(one_rank, bases, tmp_path):
    data, settings = (
        pairs.write_pairs(tmp_path / "pairs.jsonl"),
        {"max_steps": 1, "reference_cache": tmp_path / "cache"},
    )
    for quantize in (None, "nf4"):
        train(tiny_job(bases["qwen2"], tmp_path / str(quantize), data, {"quantize": quantize, "training": settings}))
    assert len(list((tmp_path / "cache").iterdir())) == 2
    with pytest.raises(UserError, match="quantize"):
        train(tiny_job(bases["qwen2"], tmp_path / "None", data, {"quantize": "nf4", "training": settings}))
    with pytest.raises(UserError, match="`lora: null` contradicts"):
        train(tiny_job(bases["stored"], tmp_path / "all", data, {"lora": None}))


@pytest.mark.parametrize("override", ["lora=null", "training.shard_weights=true", "training.offload=all"])
def test_what_contradicts_it_is_refused_by_name(override):
    with pytest.raises(UserError, match=override.replace("=", ": ")):
        load_config("demo", ["quantize=nf4", override])
