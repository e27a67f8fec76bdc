"""A prediction is scored against its own message, or not at all."""

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import evaluate, write_confusions
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.errors import UserError
from pvminer_fast.inference.predict import predict
from tests.annotations.support import MARKER, answer, read_jsonl, triple, workbook, write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")
LABELS = {
    f"Hello from {MARKER}": ("PartnershipPatient", "salutation", "Hello"),
    "The bus costs a lot": ("SDOH", "EconomicStability", "costs a lot"),
    "That is it. Bye now": ("PartnershipPatient", "signoff", "Bye now"),
    "Bye now, that is it": ("SocioEmotionalBehaviour", "None", "Bye now"),
}
GOLD = [{"text": text, "annotations": [triple(*labels)]} for text, labels in LABELS.items()]
RAW = [{"output": answer(labels)} for labels in LABELS.values()]
WITH_TEXT = [row | {"text": text} for row, text in zip(RAW, LABELS, strict=True)]


class Oracle:
    def identity(self):
        return "oracle"

    def replies(self, messages, prompter):
        return enumerate(Reply(answer(LABELS[message.text]), False) for message in messages)


@pytest.fixture
def predicted(tmp_path):
    def rows(data=GOLD, *, released=False):
        predict(Oracle(), write_jsonl(tmp_path / "data.jsonl", data), Prompter(BOOK), output := tmp_path / "out.jsonl")
        dropped = ("text_digest", "TO_PAT_YN") * released
        return [{name: row[name] for name in row if name not in dropped} for row in read_jsonl(output)]

    return rows


@pytest.fixture
def f1(tmp_path):
    def score(gold, predictions):
        paths = write_jsonl(tmp_path / "gold.jsonl", gold), write_jsonl(tmp_path / "a.jsonl", predictions)
        return evaluate(*paths, BOOK).triple.f1

    return score


def with_ids(rows):
    return [row | {"id": f"m{at}"} for at, row in enumerate(rows)]


@pytest.mark.parametrize("gold", [GOLD[::-1], GOLD[1:], with_ids(GOLD[::-1])], ids=["sorted", "fewer", "given ids"])
def test_without_ids_the_text_decides(f1, predicted, gold):
    assert [f1(gold, rows) for rows in (predicted(), WITH_TEXT, GOLD)] == [1, 1, 1]


def test_confusions_and_the_baseline_are_matched_in_the_same_way(tmp_path, predicted):
    gold = write_jsonl(tmp_path / "gold.jsonl", [*GOLD[:2], GOLD[3], GOLD[2]])
    ours, old = (write_jsonl(tmp_path / f"{age}.jsonl", predicted(released=age)) for age in (False, True))
    assert write_confusions(gold, ours, BOOK, tmp_path / "c.json").code == {}
    assert evaluate(gold, gold, BOOK, baseline=ours).against_baseline["triple"].f1 == 0
    with pytest.raises(UserError, match="only by order"):
        evaluate(gold, ours, BOOK, baseline=old)


def test_copies_of_a_text_are_told_apart_by_direction_then_case_then_order(f1):
    codes = ("CareCoordinationProvider", "CareCoordinationPatient", "SocioEmotionalBehaviour")
    gold = [
        {"text": text, "TO_PAT_YN": direction, "annotations": [triple(code, "None", "me")]}
        for text, direction, code in zip(("Call me", "Call me", "call me"), "YNN", codes, strict=True)
    ]
    rows = [row | {"output": answer((code, "None", "me"))} for row, code in zip(gold, codes, strict=True)]
    assert f1(gold, [*rows[1:], rows[0]]) == f1(gold, rows[::-1]) == 1
    assert f1([gold[0] | {"text": " CALL\r\nme"}], rows) == 1
    with pytest.raises(UserError, match="row 2 and row 3 give different answers"):
        f1(GOLD[:1], [WITH_TEXT[1], WITH_TEXT[0], WITH_TEXT[0] | RAW[1]])


def test_real_ids_on_another_text_are_refused(f1, predicted):
    named = with_ids(GOLD)
    for rows in (predicted(named), predicted(named, released=True), with_ids(WITH_TEXT), named):
        assert f1(named[::-1], rows) == 1
        with pytest.raises(UserError, match="id m0 is for another text") as caught:
            f1(with_ids(GOLD[::-1]), rows)
        assert MARKER not in str(caught.value)


def test_a_row_that_a_spreadsheet_retyped_is_read_as_it_was(tmp_path):
    right, wrong = ("SDOH", "EconomicStability", "pay"), ("SDOH", "EconomicStability", "can")
    gold = [{"id": 1, "text": "I can't pay", "annotations": [triple(*right)]}]
    listed = [triple(*right) | {"confidence": "0.9"}, triple(*wrong) | {"confidence": "0.2"}]
    rows = [
        {"id": 1, "text": "I can\u2019t\r\npay", "output": answer(right, wrong), "triples": listed, "cut_off": "yes"}
    ]
    found = evaluate(write_jsonl(tmp_path / "gold.jsonl", gold), write_jsonl(tmp_path / "a.jsonl", rows), BOOK)
    assert (found.confidence_auroc, found.rates.cut_off) == (1, 1)


def test_a_stored_digest_still_finds_its_text(f1):
    assert (
        f1(
            GOLD[1:2],
            [RAW[0] | {"text_digest": "0" * 32}, RAW[1] | {"text_digest": "4428c2a4925f854c816ab22aaeb1cc68"}],
        )
        == 1
    )


def test_a_text_without_a_prediction_is_refused(f1, predicted):
    with pytest.raises(UserError, match="no prediction for 1 of 4 messages, the first being row 4"):
        f1([*GOLD[:3], GOLD[3] | {"text": "Bye now, for good"}], predicted())


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 1, 3, 2), (1, 2, 3)])
def test_offsets_show_whether_rows_without_a_digest_are_in_order(f1, predicted, order):
    rows = predicted(released=True)
    assert f1(GOLD, rows) == f1(GOLD[:2], rows) == 1
    with pytest.raises(UserError, match="from another message"):
        f1([GOLD[at] for at in order], rows)


def test_spans_show_whether_bare_outputs_are_in_order(f1, caplog):
    assert (f1(GOLD, RAW), caplog.text) == (1, "")
    assert f1(GOLD, [{"output": answer(("SDOH", "EconomicStability", "costs a lot"))}, *RAW[1:]]) == 3 / 4
    with pytest.raises(UserError, match="its row 1 are from another message"):
        f1([GOLD[1], GOLD[0], *GOLD[2:]], RAW)


def test_without_evidence_an_order_is_accepted_only_where_it_cannot_matter(f1):
    assert f1(GOLD, [{"output": answer()}] * 4) == 0
    with pytest.raises(UserError, match="no Span shows that the order is right"):
        f1(GOLD, [{"output": answer((*labels[:2], "invented"))} for labels in LABELS.values()])


def test_a_sheet_may_stand_for_predictions(tmp_path):
    lines = [[text, *labels] for text, labels in LABELS.items()][::-1]
    lines = [["text", "Code", "Sub-code", "Span"], *lines, [*lines[0][:1], "Unknown", "", "that"]]
    workbook(lines).save(tmp_path / "a.xlsx")
    gold = write_jsonl(tmp_path / "gold.jsonl", with_ids(GOLD))
    for sheet in (tmp_path / "a.xlsx", write_csv(tmp_path / "a.csv", lines)):
        found = evaluate(gold, sheet, BOOK)
        assert (found.triple.precision, found.triple.recall) == (4 / 5, 1)
        assert dict(found.rates) == {"valid_json": None, "valid_labels": 4 / 5, "verbatim_spans": 1, "cut_off": None}


def test_a_span_that_predict_did_not_find_is_no_sign_of_another_order_unless_it_is_there(f1, predicted):
    rows = predicted(released=True)
    for at, span in ((0, "bus"), (1, "Hello")):  # a weak model happens to invent another message's word
        invented = ("SDOH", "EconomicStability", span)
        rows[at] |= {"output": answer(invented), "triples": [triple(*invented) | {"start": None, "end": None}]}
    assert f1(GOLD, rows) == 1 / 2
    with pytest.raises(UserError, match="from another message"):
        f1([GOLD[1], GOLD[0], *GOLD[2:]], rows)
