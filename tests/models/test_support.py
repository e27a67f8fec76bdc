"""Every command gives the same verdict on a model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from pvminer_fast.cli import main
from pvminer_fast.errors import UserError
from pvminer_fast.models.end_token import is_out_of_reach
from pvminer_fast.training import train
from tests.support.jobs import tiny_job
from tests.support.pairs import write_pairs

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 3087467144\n"


def edit(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def sharded_with_one_missing(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(("start", "change", "cause"), [
    ("tiny_qwen", AutoConfig.for_model("gpt2").save_pretrained, "`gpt2` architecture"),
    ("tiny_qwen", AutoConfig.for_model("mixtral").save_pretrained, "`mixtral` architecture"),
    ("tiny_qwen", edit("config.json", quantization_config={"quant_method": "awq"}), "quantised"),
    ("tiny_qwen", edit("config.json", rope_scaling={"type": "dynamic", "factor": 2.0}), "RoPE"),
    ("tiny_qwen", lambda folder: (folder / "model.safetensors").write_text(POINTER), "git lfs pull"),
    ("tiny_qwen", lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no model*"),
    ("tiny_qwen", sharded_with_one_missing, "00002-of-00002.safetensors is missing"),
    ("tiny_qwen", edit("config.json", intermediate_size=1 << 30), "the config and the weights of one model"),
    ("sft_adapter", edit("adapter_config.json", use_dora=True), "`use_dora`"),
    ("sft_adapter", edit("adapter_config.json", rank_pattern={"q_proj": 2}), "`rank_pattern`"),
    ("sft_adapter", lambda folder: (folder / "adapter_model.safetensors").write_text(POINTER), "git lfs pull"),
])  # fmt: skip
def test_every_command_refuses_in_the_same_words(request, tmp_path, monkeypatch, start, change, cause):
    change(shutil.copytree(request.getfixturevalue(start), tmp_path / "given"))
    monkeypatch.chdir(tmp_path)
    config, errors = ["--config", "demo", "model=./given"], set()
    for command in (
        ["check", *config],
        ["train", *config],
        ["run", *config, "output_dir=whole"],
        ["plan", "--model", "./given", "--output", "out"],
        ["export", "--model", "./given", "--output", "out"],
        ["predict", "--model", "./given", "--data", "sample", "--codebook", "pv-miner", "--output", "out"],
    ):
        with pytest.raises(SystemExit) as stopped:
            main(command)
        errors.add(stopped.value.code)
    assert len(errors) == 1 and cause in errors.pop()
    assert not (tmp_path / "out").exists()


def test_plan_needs_no_weights(tiny_qwen, tmp_path, capsys):
    shutil.copy(tiny_qwen / "config.json", tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(["plan", "--model", str(tmp_path), "--json"])
    wanted = sum(weight.numel() for weight in load_file(tiny_qwen / "model.safetensors").values())
    assert not stopped.value.code and json.loads(capsys.readouterr().out)["parameters"] == wanted


UNTRAINED = {
    "a twin of the unused rows": lambda head: head[-1] + 1e-4 * torch.randn_like(head[-1]),
    "zero": lambda head: torch.zeros_like(head[0]),
    "the mean": lambda head: head.mean(0),
}


@pytest.mark.parametrize("row", UNTRAINED)
def test_lora_is_refused_where_the_end_token_was_never_trained(one_rank, tiny_qwen, tmp_path, row):
    path = shutil.copytree(tiny_qwen, tmp_path / "base") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.embed_tokens.weight"][2] = UNTRAINED[row](weights["model.embed_tokens.weight"])
    save_file(weights, path, {"format": "pt"})
    settings = path.parent, tmp_path / "out", write_pairs(tmp_path / "pairs.jsonl")
    with pytest.raises(UserError, match=r"never trained to write `<\|im_end\|>`"):
        train(tiny_job(*settings, {}))
    assert train(tiny_job(*settings, {"lora": None, "training": {"max_steps": 1}})).name == "model"


def test_a_row_near_another_is_within_reach_if_some_hidden_state_makes_it_likely():
    torch.manual_seed(0)
    head, gain = 0.02 * torch.randn(500, 256), torch.full([256], 8.0)
    head[7] = head[8] + 0.004 * torch.randn(256)
    hidden = gain * torch.nn.functional.rms_norm(head[7] + 5 * (head[7] - head[8]), [256])
    assert (head @ hidden).softmax(0)[7] > 0.95
    assert not is_out_of_reach(head, gain, 7)
