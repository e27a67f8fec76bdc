"""Predictions as a workbook, a CSV file or Label Studio's tasks, and back as training data."""

import csv
import json
from dataclasses import dataclass
from xml.etree import ElementTree

import openpyxl
import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import evaluate
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.tables import Columns
from pvminer_fast.errors import UserError
from pvminer_fast.inference.predict import predict_file
from pvminer_fast.inference.reviewing import predict_for_review
from tests.annotations import test_windows
from tests.annotations.support import answer

BOOK = Codebook.load("pv-miner")
PROMPTER, COST = Prompter(BOOK, "{{ text }}"), ("SDOH", "EconomicStability")
TEXTS = [
    "=SUM(1,2) is due",
    "+1 to that",
    "-5 dollars",
    "@nurse help",
    "'=quoted",
    "caf\u00e9 \U0001f60a\r\nlines",
    "<r>a\x0b</r>",
]
ROWS = [{"Patient ID": f"=p{at}", "text": text, "age": 40 + at} for at, text in enumerate(TEXTS)]
KINDS = pytest.mark.parametrize("kind", ["xlsx", "csv"])


@dataclass
class Whole:
    """Labels each message whole, ever less surely, and adds these triples."""

    more: tuple = ()
    stop: bool = False

    def identity(self):
        return "whole"

    def replies(self, messages, prompter):
        for index, message in enumerate(messages):
            triples = [] if message.text == "Nothing." else [(*COST, message.text), *self.more]
            yield index, Reply(answer(*triples), False, dict.fromkeys(triples, 0.9 - index / 10))
            if self.stop:
                raise KeyboardInterrupt


def review(path, rows=ROWS, model=None, prompter=PROMPTER, overwrite=False):
    return list(
        predict_for_review(model or Whole(), rows, prompter, path, overwrite=overwrite, columns=Columns()).rows()
    )


def cells(path):
    if path.suffix == ".csv":
        return list(csv.reader(path.open(encoding="utf-8-sig", newline="")))
    return [list(line) for line in openpyxl.load_workbook(path).active.values]


@KINDS
def test_a_sheet_has_the_doubtful_first_keeps_text_as_text_and_reads_back_unchanged(tmp_path, kind):
    predictions = review(
        path := tmp_path / f"labels.{kind}", [{"text": "Nothing.", "Patient ID": "q"}, *ROWS, {"text": ""}]
    )
    header, *lines = cells(path)
    assert header[:9] == ["id", "text", "Code", "Sub-code", "Span", "confidence", "problems", "Patient ID", "age"]
    assert [line[0] for line in lines] == [f"message {number}" for number in range(8, 0, -1)]
    if kind == "csv":
        assert not any(cell.startswith(tuple("=+-@")) for line in lines for cell in line)
    else:
        assert {cell.data_type for line in openpyxl.load_workbook(path).active for cell in line} == {"s", "n"}
    *found, nothing = read_messages(path, BOOK, group_by="patient id")
    plain = [text.replace("\r", "") for text in TEXTS]
    assert [(one.text, one.triples, one.group) for one in found[::-1]] == [
        (text, ((*COST, text),), f"=p{at}") for at, text in enumerate(plain)
    ]
    assert nothing.triples == () and evaluate(path, predictions, BOOK).mean_f1 == 1
    assert [one.name for one in tmp_path.iterdir() if not one.name.startswith(".")] == [path.name]
    assert path.stat().st_mode & 0o777 == 0o600


@KINDS
def test_invalid_triples_are_marked_score_as_they_stand_and_stop_training(tmp_path, kind):
    wrong = ("sdoh", "Money", "due"), (*COST, "DUE"), (*COST, " due"), (*COST, ""), (*COST, "is"), (*COST, "is")
    predictions = review(path := tmp_path / f"labels.{kind}", ROWS[:1], Whole(wrong))
    assert [line[6] or "" for line in cells(path)[1:]] == [
        "", "unknown_code", "span_not_verbatim", "space_around_span", "span_not_in_message", "", "repeated",
    ]  # fmt: skip
    assert evaluate(path, predictions, BOOK).triple.f1 == 1
    with pytest.raises(UserError, match="a triple has no `Span`"):
        read_messages(path, BOOK)


def test_a_corrected_workbook_is_training_data_and_is_not_overwritten_unasked(tmp_path):
    review(path := tmp_path / "labels.xlsx", ROWS[:3])
    book = openpyxl.load_workbook(path)
    sheet, lists = book.worksheets
    codes, sub_codes = sheet.data_validations.dataValidation
    assert [cell.value for (cell,) in lists[codes.formula1.partition("!")[2].replace("$", "")]] == list(BOOK.codes)
    assert ("C2" in codes, "D9" in sub_codes, lists.sheet_state) == (True, True, "hidden")
    sheet["C2"] = sheet["D2"] = sheet["E2"] = None
    sheet["C3"], sheet["D3"], sheet["E3"] = "PartnershipPatient", "signoff", "that"
    sheet.append(["message 2", None, *COST, "to"])
    book.save(path)
    found = [one.triples for one in read_messages(path, BOOK)]
    assert found == [(), (("PartnershipPatient", "signoff", "that"), (*COST, "to")), ((*COST, TEXTS[0]),)]
    before = path.read_bytes()
    with pytest.raises(UserError, match="may hold corrections"):
        review(path)
    with pytest.raises(UserError, match="also an input"):
        review(path, path, overwrite=True)
    assert path.read_bytes() == before
    (other := tmp_path / "mine.csv").write_text("text\nHello\n")
    with pytest.raises(UserError, match="did not write it"):
        review(other, overwrite=True)
    review(path, overwrite=True)
    assert len(read_messages(path, BOOK)) == len(ROWS)


def test_a_stopped_job_continues(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        review(path := tmp_path / "labels.csv", ROWS[:2], Whole(stop=True))
    assert not path.exists()
    assert [row["triples"][0]["confidence"] for row in review(path, ROWS[:2])] == [0.9, 0.9]


@KINDS
def test_a_long_document_is_shown_in_excerpts_and_comes_back_whole(tmp_path, kind):
    row = test_windows.document(1000)
    prompter = test_windows.PROMPTER
    predictions = review(path := tmp_path / f"labels.{kind}", [row], test_windows.Taught(row), prompter)
    assert len(row["text"]) > 32_767 and max(len(line[1]) for line in cells(path)) <= 3000
    [found], [wanted] = (read_messages(data, prompter.codebook) for data in (path, [row]))
    assert found.text == wanted.text.replace("\r", "") and len(found.triples) == len(wanted.triples)
    assert [start for _, start in found.marks] == [
        len(wanted.text[:start].replace("\r", "")) for _, start in wanted.marks
    ]
    assert evaluate(path, predictions, prompter.codebook).mean_f1 == 1


def test_label_studios_tasks_have_the_valid_triples_and_read_back_once_accepted(tmp_path):
    review(
        path := tmp_path / "tasks.json",
        [{"text": "\U0001f60a rent", "ward": "B"}],
        Whole(((*COST, "rent"), ("No", "such", "rent"))),
    )
    [task] = json.loads(path.read_text())
    assert task["data"] == {"text": "\U0001f60a rent", "id": "message 1", "ward": "B"}
    result = task["predictions"][0]["result"]
    assert result[1]["value"] == {"start": 2, "end": 6, "text": "rent", "labels": ["SDOH > EconomicStability"]}
    labels = ElementTree.parse(tmp_path / "tasks.xml").find("Labels")
    assert (labels.get("name"), labels.get("toName")) == (result[1]["from_name"], result[1]["to_name"])
    assert "SDOH > EconomicStability" in [label.get("value") for label in labels]
    [message] = read_messages([task | {"id": 1, "annotations": [{"result": result}]}], BOOK)
    assert message.triples == ((*COST, "\U0001f60a rent"), (*COST, "rent"))


def test_json_lines_still_refuse_other_endings(tmp_path):
    with pytest.raises(UserError, match=r"also writes \.xlsx"):
        predict_file(Whole(), ROWS, PROMPTER, tmp_path / "out.parquet")
