import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from pvminer_fast.errors import UserError
from pvminer_fast.training.export import export
from tests.support.plain import with_lora

IDS = torch.arange(5, 300, 7)[None]


def make_adapter(source, folder, dtype=torch.float32, **settings):
    """An adapter on a copy of `source` that is stored in several shards."""
    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(folder / "base", max_shard_size="20KB")
    AutoTokenizer.from_pretrained(source).save_pretrained(folder / "base")
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    adapted = with_lora(base, 4, 6, init_lora_weights=False, **settings)
    adapted.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize(("family", "settings"), [("tiny_qwen", {}), ("tiny_llama", {"use_rslora": True})])
def test_the_merged_model_gives_the_adapters_log_probs(request, tmp_path, family, settings):
    adapted = make_adapter(request.getfixturevalue(family), tmp_path, **settings)
    export(str(tmp_path / "adapter"), tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        merged(IDS).logits.log_softmax(-1), adapted(IDS).logits.log_softmax(-1), atol=1e-4, rtol=0
    )
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (family == "tiny_qwen")
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) > 2
    assert "strftime_now" not in AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


@pytest.mark.parametrize(("option", "dtype"), [("auto", torch.bfloat16), ("fp32", torch.float32)])
def test_weights_are_merged_in_fp32_and_cast_once(tiny_llama, tmp_path, option, dtype):
    expected = make_adapter(tiny_llama, tmp_path, torch.bfloat16).merge_and_unload().to(dtype).state_dict()
    export(str(tmp_path / "adapter"), tmp_path / "merged", option)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="auto")
    torch.testing.assert_close(merged.state_dict(), expected, atol=1e-6, rtol=0)


def test_only_an_earlier_export_is_replaced(tiny_qwen, sft_adapter, tmp_path):
    for model in (tiny_qwen, sft_adapter):
        export(str(model), tmp_path / "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_qwen), sft_adapter)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, adapted(IDS).logits
    )
    (notes := tmp_path / "merged" / "notes.txt").write_text("mine")
    for output in (tmp_path / "merged", tmp_path, notes, tiny_qwen, sft_adapter):
        with pytest.raises(UserError, match=r"did not write|also an input"):
            export(str(sft_adapter), output)
    assert notes.read_text() == "mine"


def test_an_adapter_that_we_would_merge_wrongly_is_refused(sft_adapter, tmp_path):
    path = shutil.copytree(sft_adapter, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"alpha_pattern": {"q_proj": 1}}))
    with pytest.raises(UserError, match="alpha_pattern"):
        export(str(path.parent), tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
