"""The functions of docs/api.md, called as a notebook calls them."""

import json
import math
import re
import subprocess
import sys
from importlib import import_module

import datasets
import pandas
import pytest
import torch

import pvminer_fast
from pvminer_fast import UserError
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.config import load_config
from tests.annotations.support import MARKER, answer, read_jsonl, write_jsonl
from tests.support.launch import ROOT

ROWS = read_jsonl(resolve("sample"))[:8]
SHORT = {"codebook": "pv-miner", "template": "Label: {{ text }}", "max_new_tokens": 4, "precision": "fp32"}
RELEASED = [
    "annotations.codebook.Codebook", "annotations.files.evaluate", "annotations.files.write_confusions",
    "annotations.files.write_pairs", "annotations.prompts.Prompter", "annotations.splits.split_messages",
    "config.load_config", "inference.endpoint.Endpoint", "inference.local.LocalModel", "inference.predict.predict",
    "pipeline.check.check", "pipeline.compare.compare", "pipeline.report.render_report", "pipeline.run.run",
    "training.export.export", "training.train",
]  # fmt: skip


def settings(model, folder, data):
    return {
        "model": model,
        "output_dir": folder,
        "data": {"train": data, "template": "Label: {{ text }}"},
        "objective": "sft",
        "training": {"max_steps": 1, "precision": "fp32", "saved_adapters": 1},
        "predict": {"max_new_tokens": 3},
    }


def test_importing_and_scoring_load_no_torch():
    code = "import sys, pvminer_fast as p; print(p.evaluate('sample', 'sample').triple.f1, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0 False\n"


@pytest.mark.parametrize("name", RELEASED)
def test_the_names_of_the_released_docs_are_there(name):
    module, _, function = f"pvminer_fast.{name}".rpartition(".")
    assert callable(getattr(import_module(module), function))


def test_train_takes_a_dict_a_config_or_a_path_even_after_its_script_is_imported(one_rank, tiny_qwen, tmp_path):
    data = write_jsonl(tmp_path / "train.jsonl", ROWS)
    config = load_config(settings(tiny_qwen, tmp_path / "b", data))
    (tmp_path / "config.yaml").write_text(config.model_dump_json())
    results = [
        pvminer_fast.train(settings(tiny_qwen, tmp_path / "a", pandas.DataFrame(ROWS))),
        pvminer_fast.train(config),
    ]
    import_module("pvminer_fast.train")
    results.append(pvminer_fast.train(str(tmp_path / "config.yaml"), f"output_dir={tmp_path / 'c'}"))
    assert [result.parent.name for result in results] == ["a", "b", "c"]
    assert len({(result / "adapter_model.safetensors").read_bytes() for result in results}) == 1
    assert not list(tmp_path.rglob(".given*"))


def test_run_and_compare_return_their_figures(tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("pvminer_fast.pipeline.stages.train_in_process", pvminer_fast.train)
    results = pvminer_fast.run(settings(tiny_qwen, tmp_path / "run", ROWS))
    test = read_jsonl(tmp_path / "run/data/test.jsonl")
    rows = pvminer_fast.predict(tmp_path / "run/model", test, max_new_tokens=3)
    assert pvminer_fast.evaluate(test, rows) == results.models["sft"].test
    arms = "compare={arms: [sft-continued], splits: [validation]}"
    comparison = pvminer_fast.compare(settings(tiny_qwen, str(tmp_path / "compare"), ROWS), arms)
    assert list(comparison.splits["validation"].arms) == ["sft", "sft-continued"]


def test_predict_gives_the_files_rows_for_data_of_every_kind(tiny_qwen, tmp_path):
    texts = [row["text"] for row in ROWS[:3]] + ["", ROWS[0]["text"]]
    rows = [{"text": text} for text in texts]
    wanted = pvminer_fast.predict(
        str(tiny_qwen), str(write_jsonl(tmp_path / "a.jsonl", rows)), tmp_path / "out.jsonl", **SHORT
    )
    assert [row | {"format_version": 1} for row in wanted] == read_jsonl(tmp_path / "out.jsonl")
    assert [row["id"] for row in wanted] == [f"message {number}" for number in range(1, 6)]
    for data in (texts, iter(texts), rows, pandas.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert pvminer_fast.predict(tiny_qwen, data, **SHORT) == wanted


@pytest.mark.parametrize(("data", "options", "cause"), [
    (f"I cannot pay, {MARKER}.", {}, "in a list"), (f"{MARKER} " * 200, {}, "in a list"),
    (f"{MARKER} has pain 7/10", {}, "in a list"),
    (["Hi"], {"max_tokens": 5}, "unknown key `max_tokens`"), (["Hi"], {"overwrite": True}, "needs an output"),
])  # fmt: skip
def test_a_mistake_in_a_call_is_named_without_the_text(tiny_qwen, data, options, cause):
    with pytest.raises(UserError, match=cause) as error:
        pvminer_fast.predict(tiny_qwen, data, **SHORT, **options)
    assert MARKER not in str(error.value)


def test_gold_with_other_labels_is_scored_by_those_without_a_codebook():
    gold = [{"id": 1, "text": "a b c", "annotations": json.loads(answer(("Drug", "Name", "a"), ("Dose", "None", "b")))}]
    marked = {"Code": "Junk", "Sub-code": "None", "Span": "c", "problems": ["unknown_code"]}
    output = answer(("Drug", "Name", "a"), ("Route", "None", "b"), ("Junk", "None", "c"))
    scores = pvminer_fast.evaluate(iter(gold), iter([{"id": 1, "output": output, "triples": [marked]}]))
    assert (scores.code.f1, scores.sub_code.f1, scores.triple.f1, scores.gold_outside_codebook) == (0.5, 1, 0.4, 0)


def test_the_documented_loop_is_dpo_on_the_models_own_forward(tiny_qwen):
    from tests.batching.test_logprobs import own_forward

    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)[-1]
    ours, plain = {"name": tiny_qwen}, {"name": tiny_qwen, "answer_logprobs": own_forward}
    for names, text in ((ours, code), (plain, code.replace("from pvminer_fast import answer_logprobs", ""))):
        torch.manual_seed(0)
        exec(text, names)
    assert ours["loss"].item() == pytest.approx(plain["loss"].item(), rel=1e-4)
    assert ours["loss"] < 0.95 * math.log(2)
