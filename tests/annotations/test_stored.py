"""What the first release's commands wrote still opens, and a newer version is refused. Never edit `stored/`."""

import json
import re
from pathlib import Path

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import Confusions
from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import read_replies
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from pvminer_fast.pipeline.check import Findings
from pvminer_fast.pipeline.comparison import Comparison
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.results import Results

STORED = Path(__file__).with_name("stored")


def finished_stage(path):
    (path.parent / "pairs.jsonl").touch()
    return Ledger(path.parent).stage("pairs.jsonl", "b7e5826afad1fa3280c57abbed70c9c8", pytest.fail).name


READERS = {  # the file, how to read something from it, and what that is
    "check.json": (lambda path: Findings.load(path).splits["test"].messages, 24),
    "comparison.json": (lambda path: round(Comparison.load(path).splits["test"].arms["dpo"]["code"].mean, 3), 0.789),
    "confusions.json": (
        lambda path: Confusions.load(path, Codebook.load("pv-miner")).sub_code,
        {"signoff": {"salutation": 1}},
    ),
    "pairs.jsonl": (lambda path: [len(one.rejected) for one in read_examples(path, load_config("demo"))], [2]),
    "predictions.jsonl": (
        lambda path: json.loads(read_replies(path, [Message("message 2", "")])[0].output)["results"][0]["Span"],
        "two",
    ),
    "results.json": (lambda path: Results.load(path).models["sft"].validation.code.gold, 27),
    "run.json": (finished_stage, "pairs.jsonl"),
}


@pytest.mark.parametrize("name", READERS)
def test_version_1_opens_and_version_2_is_refused(tmp_path, name):
    (read, wanted), text = READERS[name], (STORED / name.replace(".", "-1.")).read_text()
    (path := tmp_path / name).write_text(text)
    assert read(path) == wanted
    path.write_text(text.replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match=rf"{re.escape(name)} has format version 2.*Upgrade"):
        read(path)
