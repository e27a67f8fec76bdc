"""From a tool's export through `init`, folds, the report and a corrected workbook to training again."""

import json
import re
from pathlib import Path

import openpyxl
import pytest
import yaml

import pvminer_fast
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.cli import main
from pvminer_fast.errors import UserError
from pvminer_fast.pipeline import opening, overview
from tests.annotations.support import MARKER, answer, read_jsonl, write_csv
from tests.pipeline.test_run import readable

COST, THANKS = ("Need", "Cost"), ("Thanks", "None")


def task(at):
    """As Label Studio exports it. Two people labelled the first four, and the last is a long note."""
    text = f"Rent {at} is due. Thanks, {MARKER}. " + " ".join(
        f"Day{at}x{day} passed." for day in range(40 if at == 11 else 1)
    )
    spans = {"Need > Cost": f"Rent {at}", "Thanks": "Thanks"}
    values = [
        {"start": text.index(span), "end": text.index(span) + len(span), "text": span, "labels": [label]}
        for label, span in spans.items()
    ]
    results = [{"from_name": "label", "to_name": "text", "type": "labels", "value": value} for value in values]
    done = [{"completed_by": 1, "result": results}, *[{"completed_by": 2, "result": results[: at % 2 + 1]}] * (at < 4)]
    return {"id": at, "data": {"text": text, "patient": f"p{at}", "topic": "money"}, "annotations": done}


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_the_whole_loop(tiny_qwen, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("export.json").write_text(json.dumps([task(at) for at in range(12)]))
    assert command("init", "export.json", "--model", tiny_qwen) == 0
    data = {"train": "export.json", "codebook": "codebook.yaml", "disagreement": "majority", "group_by": "patient"}
    assert yaml.safe_load(Path("config.yaml").read_text())["data"] == data
    assert Codebook.load("codebook.yaml") == Codebook.model_validate(
        {"codes": {"Need": {"sub_codes": ["Cost"]}, "Thanks": None}}
    )
    assert "exists" in command("init", "export.json")

    assert "data.disagreement" in command("check", "--config", "config.yaml", "data.disagreement=refuse")
    assert re.search(r"Agreement of 2 annotators, on the 4 messages(?s:.*)Thanks +0\.00", capfd.readouterr().out)

    settings = [
        "data.template='{{ topic }}: {{ text }}'",
        "data.window=200",
        "objective.name=pvminer",
        "predict.samples=null",
    ]
    settings += [
        "training={max_steps: 1, examples_per_step: 2, precision: fp32, saved_adapters: 1}",
        "predict.max_new_tokens=3",
    ]
    results = pvminer_fast.run("config.yaml", *settings, "split.folds=2")
    tested = [{row["id"] for row in read_jsonl(Path(folder, "data/test.jsonl"))} for folder in ("run", "run/fold-2")]
    assert tested[0] ^ tested[1] == set(map(str, range(12))) and results.overview.test.messages == 12
    assert any(
        ", window 2" in row["id"] for path in Path("run").rglob("pairs.jsonl") for row in read_jsonl(path)
    ) or any("windows" in row for path in Path("run").rglob("sft-validation.jsonl") for row in read_jsonl(path))
    page = readable(Path("run/report.html"))
    assert MARKER not in page and all(
        part in page for part in ("too small to tell", "Annotators", "Need: Cost", "one of 2 models")
    )

    new = write_csv(Path("new.csv"), [["text", "topic", "patient"], ["Rent is due.", "money", "p20"]])
    assert (
        command("predict", "--model", "run/model", "--data", new, "--output", "labels.xlsx", "--max-new-tokens", 3) == 0
    )
    book = openpyxl.load_workbook("labels.xlsx")
    book.active["C2"], book.active["D2"], book.active["E2"] = *COST, "Rent"
    book.save("labels.xlsx")
    capfd.readouterr()
    assert (
        command("check", "--config", "config.yaml", *settings, "data.train=[export.json, labels.xlsx]", "--json") == 0
    )
    assert json.loads(capfd.readouterr().out)["splits"]["train"]["labels"]["Need: Cost"] == 13
    with pytest.raises(UserError, match="no column `topic`"):
        pvminer_fast.predict("run/model", ["Rent is due."])


def test_init_takes_pv_miners_codebook_for_its_labels(tmp_path):
    assert command("init", "sample", "--output", tmp_path) == 0
    assert Codebook.load(tmp_path / "codebook.yaml").codes.keys() == Codebook.load("pv-miner").codes.keys()
    assert read_messages("sample", Codebook.load(tmp_path / "codebook.yaml")) == read_messages(
        "sample", Codebook.load("pv-miner")
    )


def test_the_overviews_figures():
    """The model is right, and sure, on 30 of 40 messages. The commonest label is on all, and covers half of each."""
    book = Codebook.model_validate({"codes": {"Need": {"sub_codes": ["Cost"]}, "Thanks": None}})
    messages = [Message(str(at), "rent due", (Triple(*COST, "rent"),)) for at in range(40)]
    given = [((*THANKS, "rent"), at / 100) if at < 10 else ((*COST, "rent"), 0.9) for at in range(40)]
    replies = [Reply(answer(one), False, {Triple(*one): sure}) for one, sure in given]
    found = overview.overview([overview.Tested(messages, messages, replies)], messages, book)
    assert [one.f1 for one in found.trivial.metrics.values()] == [1, 1, 1, 0]
    assert {label: (one.precision, one.recall) for label, one in found.pairs.items()} == {
        "Need: Cost": (1, 0.75),
        "Thanks": (0, 0),
    }
    assert [(one.precision, one.caught) for one in found.review[:3]] == [(0.75, 0), (30 / 36, 0.4), (1, 1)]
    said = " ".join(opening.how_good(found))
    assert "75% were exactly right" in said and "on 1 of the 4 scores" in said
    assert re.search(r"may be off by 1\d points", *opening.doubts(found))
