"""Our export, through llama.cpp's own converter and server.

LLAMA_SERVER names `llama-server`, and LLAMA_CONVERTER `convert_hf_to_gguf.py`. The converter knows only published
tokenizers, so the base is SmolLM2-135M-Instruct: from the hub's cache, or from the folder that LLAMA_BASE names.
"""

import http.client
import os
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pvminer_fast
from pvminer_fast.training.export import export
from tests.annotations.support import answer
from tests.support.launch import free_port
from tests.support.plain import with_lora

SERVER, CONVERTER = os.environ.get("LLAMA_SERVER"), os.environ.get("LLAMA_CONVERTER")
BASE = os.environ.get("LLAMA_BASE", "HuggingFaceTB/SmolLM2-135M-Instruct")
pytestmark = pytest.mark.skipif(not (SERVER and CONVERTER), reason="set LLAMA_SERVER and LLAMA_CONVERTER")

TEXTS = ["I cannot pay my rent.", "Hello nurse, thank you!", 'The "caf\xe9" pills \U0001f60a\ncost too much.']
LESSON = [("SDOH", "EconomicStability", "cannot pay"), ("PartnershipPatient", "salutation", "Hello")]
OPTIONS = {"codebook": "pv-miner", "template": "Label: {{ text }}", "max_new_tokens": 64}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Trained just enough to write the answer's layout."""
    torch.manual_seed(0)
    model = with_lora(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), 8, 16)
    tokenizer, prompts, answers = AutoTokenizer.from_pretrained(BASE), [], []
    for text, triple in zip(["We cannot pay for food.", "Hello doctor."], LESSON, strict=True):
        chat = [{"role": "user", "content": f"Label: {text}"}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        answers.append(tokenizer.encode(answer(triple) + tokenizer.eos_token))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(12):
        optimizer.zero_grad()
        (-torch.cat(pvminer_fast.answer_logprobs(model, prompts, answers)).mean()).backward()
        optimizer.step()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def is_ready(port):
    with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


@pytest.fixture(scope="module")
def served(adapter, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    export(str(adapter), folder / "model", "fp32")
    subprocess.run(
        [sys.executable, CONVERTER, folder / "model", "--outtype=f32", "--outfile", folder / "m.gguf"], check=True
    )
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    small = ["--threads", "1", "--ctx-size", "2048", "--parallel", "3"]
    with subprocess.Popen(
        [SERVER, "-m", folder / "m.gguf", "--host", "127.0.0.1", "--port", str(port), *exact, *small]
    ) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None
                time.sleep(0.2)
            url = f"http://127.0.0.1:{port}/v1"
            yield lambda **options: pvminer_fast.predict("m", TEXTS, endpoint=url, retries=0, **OPTIONS | options)
        finally:
            server.kill()


def test_greedy_replies_and_confidences_are_the_local_ones(adapter, served):
    theirs, ours = served(), pvminer_fast.predict(adapter, TEXTS, precision="fp32", **OPTIONS)
    assert [(row["output"], row["cut_off"]) for row in theirs] == [(row["output"], row["cut_off"]) for row in ours]
    found, expected = ([one["confidence"] for row in rows for one in row["triples"]] for rows in (theirs, ours))
    assert len(expected) >= 2
    assert found == pytest.approx(expected, rel=1e-3)


def test_constrained_replies_are_valid(served):
    for options in ({}, {"samples": 2, "temperature": 1.5}, {"max_new_tokens": 12}):
        rows = served(constrained=True, **options)
        triples = [triple for row in rows for triple in row["triples"]]
        assert all(triple["valid"] for triple in triples)
        assert all(row["cut_off"] for row in rows) if "max_new_tokens" in options else triples


def test_samples_repeat_with_their_seed(served):
    first, again, other = (
        [sample["output"] for row in served(samples=2, seed=seed, temperature=1.2) for sample in row["samples"]]
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[::2] != first[1::2]
