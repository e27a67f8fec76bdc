"""What we save loads wherever its base does.

With OLD_TRANSFORMERS set to a Python that has transformers 4.57, which llama.cpp's converter needs, that loads it too.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pvminer_fast.training import train
from pvminer_fast.training.export import export
from tests.models.test_adapters import IDS, make_adapter
from tests.support.jobs import tiny_job
from tests.support.pairs import write_pairs
from tests.support.tiny import save_tiny_model

SCALING = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}  # fmt: skip
PROBE = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Hello doctor, I cannot pay for the new pills"}]
    ids = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]])
    reply = model.generate(ids, max_new_tokens=8)
    print(json.dumps([reply.tolist(), model(ids).logits[0, -1].tolist()]))
"""


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def saved(one_rank, tmp_path_factory):
    """From a Llama 3.1 as transformers 4 stores it: all weights, a merged adapter, and one with a new token."""
    folder = tmp_path_factory.mktemp("saved")
    base = save_tiny_model(folder / "base", "llama")
    config = read(base / "config.json") | {"rope_scaling": SCALING, "rope_theta": 500.0}
    del config["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config))
    settings = read(base / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    (base / "tokenizer.model").write_bytes(b"pieces")
    data, short = write_pairs(folder / "pairs.jsonl"), {"training": {"max_steps": 1}}
    whole = train(tiny_job(base, folder / "whole", data, short | {"lora": None}))
    export(str(train(tiny_job(base, folder / "lora", data, short))), folder / "merged")
    make_adapter(base, folder / "adapter", pad=True)
    export(str(folder / "adapter"), folder / "padded")
    return whole, folder / "merged", folder / "padded"


def test_the_small_files_are_in_the_form_that_every_version_reads(saved):
    for folder in saved:
        config, generation = read(folder / "config.json"), read(folder / "generation_config.json")
        assert (config["rope_scaling"], config["rope_theta"]) == (SCALING, 500)
        assert read(folder / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"
        assert (generation["do_sample"], generation["temperature"]) == (False, 0)


def test_a_config_that_transformers_5_wrote_gains_the_older_keys(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", rope_parameters=SCALING | {"rope_theta": 500.0})
    export(str(base), tmp_path / "merged")
    config = read(tmp_path / "merged" / "config.json")
    assert (config["rope_scaling"], config["rope_theta"]) == (SCALING, 500)
    before, after = (AutoModelForCausalLM.from_pretrained(one)(IDS).logits for one in (base, tmp_path / "merged"))
    assert torch.equal(before, after)


@pytest.mark.skipif("OLD_TRANSFORMERS" not in os.environ, reason="needs a Python with transformers 4.57")
def test_transformers_4_gives_the_same_ids_logits_and_greedy_replies(saved):
    new, old = (
        map(json.loads, subprocess.check_output([python, "-c", PROBE, *saved]).splitlines())
        for python in (sys.executable, os.environ["OLD_TRANSFORMERS"])
    )
    for _, (reply, logits), (old_reply, old_logits) in zip(saved, new, old, strict=True):
        assert old_reply == reply
        assert old_logits == pytest.approx(logits, abs=1e-5)


def test_a_base_in_one_numbered_shard_exports_to_a_model_that_loads(tiny_llama, tmp_path):
    base, name = shutil.copytree(tiny_llama, tmp_path / "base"), "model-00001-of-00001.safetensors"
    (base / "model.safetensors").rename(base / name)
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(base / name), name)}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    wanted = make_adapter(base, tmp_path / "adapter")
    export(str(tmp_path / "adapter"), tmp_path / "merged")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, wanted)
