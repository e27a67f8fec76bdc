import json
import subprocess
import sys
from pathlib import Path

import pytest

from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.cli import main
from pvminer_fast.config import load_config
from pvminer_fast.costs.saving import ample_arranger, token_saving
from tests.annotations.support import MARKER, read_jsonl, triple, write_jsonl

SAMPLE = read_jsonl(resolve("sample"))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder where `wrong.jsonl` takes every signoff of the sample for a salutation."""
    monkeypatch.chdir(tmp_path)
    rows = [{"id": row["id"], "output": json.dumps({"results": row["annotations"]})} for row in SAMPLE]
    write_jsonl(tmp_path / "right.jsonl", rows)
    write_jsonl(
        tmp_path / "wrong.jsonl", [row | {"output": row["output"].replace("signoff", "salutation")} for row in rows]
    )

    def run(line):
        with pytest.raises(SystemExit) as caught:
            main(line.split())
        return caught.value.code or capsys.readouterr().out

    return run


def test_confusions_lead_to_pairs_that_the_trainer_reads(command):
    signoffs = json.dumps(SAMPLE).count('"signoff"')
    assert f"0 Code and {signoffs} Sub-code" in command(
        "confusions --gold sample --predictions wrong.jsonl --output c.json"
    )
    line = "pairs --data sample --codebook pv-miner --confusions c.json --output p.jsonl --seed 3"
    assert "353 pairs" in command(line)
    first = Path("p.jsonl").read_bytes()
    assert "353 pairs" in command(line)
    assert Path("p.jsonl").read_bytes() == first
    for row in read_jsonl(Path("p.jsonl")):
        if row["rejected"].count("signoff") < row["chosen"].count("signoff") and row["kind"] == "confusion":
            assert row["rejected"] == row["chosen"].replace("signoff", "salutation")
    config = load_config("demo")
    from_pairs, direct = (
        [(one.id, one.prompt, one.chosen) for one in read_examples(path, config)] for path in ("p.jsonl", "sample")
    )
    assert from_pairs == direct


def test_stored_pairs_open():
    (example,) = read_examples(Path(__file__).parents[1] / "annotations/stored/pairs-1.jsonl", load_config("demo"))
    assert (example.id, len(example.rejected)) == ("m007", 2)


def test_evaluate_prints_json_or_tables(command):
    line = "evaluate --gold sample --predictions right.jsonl --baseline wrong.jsonl --group-by patient"
    found = json.loads(command(f"{line} --json"))
    assert {
        found[name][figure]
        for name in ("code", "sub_code", "span", "triple")
        for figure in ("precision", "recall", "f1")
    } == {1}
    assert [gain["interval"][0] > 0 for gain in found["against_baseline"].values()] == [False, True, False, True]
    assert all(text in command(f"{line} --per-class") for text in ("100.0 (100.0 to", "signoff", "valid JSON 100.0"))


@pytest.mark.parametrize("line", ["pairs --data sample", "confusions --gold sample --predictions wrong.jsonl"])
@pytest.mark.parametrize("output", ["wrong.jsonl", "right.jsonl"])
def test_no_other_file_is_overwritten(command, line, output):
    before = Path(output).read_bytes()
    assert command(f"{line} --output {output}").startswith(f"error: {output} ")
    assert Path(output).read_bytes() == before


def test_check_reports_the_data_without_weights_or_text(command, tiny_qwen, tmp_path):
    (model := tmp_path / "model").mkdir()
    for path in tiny_qwen.glob("*.j*"):
        (model / path.name).write_bytes(path.read_bytes())
    odd = {
        "id": "odd",
        "patient": "p01",
        "text": MARKER,
        "annotations": [triple("SocioEmotionalBehaviour", "", "Zebulon!")],
    }
    write_jsonl(tmp_path / "test.jsonl", [odd, SAMPLE[5] | {"id": "copy", "patient": "new"}])
    line = f"check --config demo model={model} data.test=test.jsonl data.group_by=patient"
    found, shown = json.loads(command(f"{line} --json")), command(f"{line} --gpus 2")
    train = found["splits"]["train"]
    assert (train["messages"], train["without_triples"], train["pairs"]) == (120, 3, 353)
    assert sum(train["labels"].values()) == sum(len(row["annotations"]) for row in SAMPLE)
    assert found["warnings"] == [
        "1 message(s) of test also stand in train: copy.",
        "1 message(s) of test share a data.group_by value with train: odd.",
        "1 Span(s) of test are not in their message: odd.",
    ]
    config = load_config("demo")
    tokenizer = ChatTokenizer.load(str(model))
    examples = load_examples(config.data.train, config, tokenizer)
    one, two = (token_saving(examples, config, ample_arranger(config, tokenizer.source, ranks)) for ranks in (1, 2))
    assert (found["tokens_pairwise"], found["tokens_computed"]) == one
    assert f"computes {two.computed:,.0f} tokens" in shown
    assert all(text in shown for text in ("2 rank(s)", "SDOH: EconomicStability", *found["warnings"]))
    assert "Zebulon" not in shown


def test_commands_without_a_model_do_not_import_torch(command):
    script = """
import sys
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.costs.saving import token_saving
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.cli import app
for line in sys.argv[1:]:
    app(line.split(), standalone_mode=False)
assert not {"torch", "transformers", "datasets"} & sys.modules.keys()
"""
    scoring = "--gold sample --predictions wrong.jsonl"
    lines = ["--help", f"evaluate {scoring}", f"confusions {scoring} --output c.json", "pairs --data sample --output p"]
    assert (
        "353 pairs"
        in subprocess.run([sys.executable, "-c", script, *lines], check=True, capture_output=True, text=True).stdout
    )
