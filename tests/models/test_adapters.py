"""Adapters that PEFT wrote: each one gives PEFT's logits in prediction, export and further training, or is refused."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.errors import UserError
from pvminer_fast.models.merging import MergedModel
from pvminer_fast.models.source import ModelSource
from pvminer_fast.training import train
from pvminer_fast.training.export import export
from tests.support.jobs import tiny_job
from tests.support.pairs import write_pairs
from tests.support.plain import Plain, with_lora

IDS = torch.arange(5, 300, 7)[None]
EMBEDDINGS = ["embed_tokens", "lm_head"]
KINDS = {
    "regex": {"targets": r".*layers\.1\..*(q_proj|down_proj)|.*\.0\.mlp\..*_proj"},
    "all-linear": {"targets": "all-linear"},
    "excluded": {"exclude_modules": ["layers.0.mlp.up_proj", "k_proj"]},
    "layers": {"layers_to_transform": [1]},
    "embeddings": {"modules_to_save": EMBEDDINGS},
    "head": {"modules_to_save": ["lm_head"]},
    "input": {"modules_to_save": ["embed_tokens"]},
    "tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "pad": {"pad": True},
    "pad and head": {"pad": True, "modules_to_save": ["lm_head"]},
}


def base_model(base, pad):
    model = AutoModelForCausalLM.from_pretrained(base)
    if pad:
        model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
    return model


def make_adapter(base, folder, pad=False, **settings):
    """Returns the logits that PEFT gives after loading it."""
    torch.manual_seed(0)
    adapted = with_lora(base_model(base, pad), 4, 6, init_lora_weights=False, **settings)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name or (pad and "embed_tokens" in name):
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    if pad:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_special_tokens({"pad_token": "<pad>"})
        tokenizer.save_pretrained(folder)
    return pefts_logits(base, folder, pad)


@torch.no_grad()
def pefts_logits(base, folder, pad):
    return PeftModel.from_pretrained(base_model(base, pad), folder)(IDS).logits


@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
@pytest.mark.parametrize("kind", KINDS)
def test_prediction_and_export_give_pefts_logits(request, tmp_path, family, kind):
    wanted = make_adapter(request.getfixturevalue(family), tmp_path / "adapter", **KINDS[kind])
    export(str(tmp_path / "adapter"), tmp_path / "merged")
    loaded = MergedModel(ModelSource.resolve(str(tmp_path / "adapter")), "fp32", "torch", "cpu").model
    for model in (loaded, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(model(IDS).logits, wanted, atol=1e-4, rtol=0)
    assert (AutoTokenizer.from_pretrained(tmp_path / "merged").pad_token == "<pad>") == ("pad" in kind)


@pytest.mark.parametrize(("kind", "sharded"), [("regex", False), ("excluded", False), ("pad and head", True)])
def test_training_further_follows_peft_and_keeps_the_targets_and_embeddings(
    one_rank, tiny_qwen, tmp_path, kind, sharded
):
    make_adapter(tiny_qwen, adapter := tmp_path / "adapter", **KINDS[kind])
    training = {"max_steps": 2, "examples_per_step": 5, "warmup_ratio": 0, "max_grad_norm": 0, "shard_weights": sharded}
    config = tiny_job(adapter, tmp_path / "out", write_pairs(tmp_path / "pairs.jsonl"), {"training": training})
    result = train(config)

    model = PeftModel.from_pretrained(base_model(tiny_qwen, "pad" in kind), adapter)
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
    examples = load_examples(config.data.train, config, ChatTokenizer.load(config.model))
    plain = Plain(model, examples, config.objective)
    optimizer = torch.optim.AdamW(plain.trained().values(), weight_decay=0)
    for rate in (3e-3, 1.5e-3):
        optimizer.param_groups[0]["lr"] = rate
        plain.backward(examples)
        optimizer.step()
    torch.testing.assert_close(pefts_logits(tiny_qwen, result, "pad" in kind), model(IDS).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("change", "cause"), [
    ({"an_option_of_tomorrow": True}, "`an_option_of_tomorrow`"), ({"task_type": "SEQ_CLS"}, "`task_type`"),
    ({"bias": "all"}, "`bias`"), ({"r": 8}, "does not fit"), ({"target_modules": ["q_proj"]}, "does not fit"),
    ({"target_modules": None}, "`target_modules`"),
])  # fmt: skip
def test_options_are_an_allowlist(sft_adapter, tmp_path, change, cause):
    path = shutil.copytree(sft_adapter, tmp_path / "adapter") / "adapter_config.json"
    options = json.loads(path.read_text()) | {"an_option_that_is_off": None}
    path.write_text(json.dumps(options))
    export(str(path.parent), tmp_path / "merged")
    path.write_text(json.dumps(options | change))
    with pytest.raises(UserError, match=cause):
        export(str(path.parent), tmp_path / "merged")


@pytest.mark.parametrize("settings", [{"targets": ["q_proj", "lm_head"]}, {"modules_to_save": ["norm"]}], ids=str)
def test_weights_beside_lora_and_embeddings_are_refused(tiny_llama, tmp_path, settings):
    make_adapter(tiny_llama, tmp_path / "adapter", **settings)
    with pytest.raises(UserError, match=r"weight \S*(lm_head|norm)"):
        export(str(tmp_path / "adapter"), tmp_path / "merged")
