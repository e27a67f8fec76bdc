import pytest

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, rows, spans, triples

SPANS = [{"start": start, "end": end, "label": label} for start, end, label, _ in spans()]


def task(**fields):
    return {"text": TEXT, "_input_hash": -5, "_task_hash": 9, "answer": "accept"} | fields


def test_spans_and_meta(notices):
    rejected = {"start": 0, "end": 4, "label": "A", "answer": "reject"}
    record = task(spans=[*SPANS, rejected], meta={"patient": "p1", "score": 0.5}, _annotator_id="set-ana")
    assert rows(record) == [
        {"id": "-5", "text": TEXT, "patient": "p1", "annotator": "set-ana", "annotations": triples()}
    ]
    assert not notices.text


def test_only_an_accepted_task_can_have_no_triples(notices):
    records = [task(spans=SPANS, answer=answer) for answer in ("reject", "ignore", None)]
    read = rows(*records, task(spans=SPANS[:1], _view_id="ner"), task())
    assert [row["annotations"] for row in read] == [Unlabelled.SKIPPED] * 4 + [[]]
    assert "yes-or-no answers about a suggested span (1)" in notices.text


def test_messages_that_share_a_hash_get_their_own_ids():
    read = rows(task(_session_id="a"), task(_session_id="b"), task(text="Other"), task(meta={"patient": 2}))
    assert [row["id"] for row in read] == ["-5", "-5", "-5-2", "-5-3"]


def test_tokens_settle_the_counting():
    tokens = [{"text": text} for text in ("😀😀😀", "no", "ok", "go")]
    span = {"start": 7, "end": 9, "token_start": 1, "token_end": 1, "label": "A"}
    (row,) = rows(task(text="😀😀😀 no ok go", tokens=tokens, spans=[span]))
    assert row["annotations"] == [{"Code": "A", "Span": "no", "start": 4}]


def test_a_quote_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="row 1: a span at 0 to 4 does not hold the text that it quotes"):
        rows(task(spans=[{"start": 0, "end": 4, "label": "A", "text": "rent"}]))


def test_choices_and_questions_label_the_whole_text():
    options = [{"id": 1, "text": "Urgent"}, {"id": "REFILL", "text": "A refill"}]
    chosen = task(text="Help", _input_hash=1, _view_id="choice", options=options, accept=[1, "REFILL"], spans=SPANS)
    asked = [
        task(text="Hi", label=label, answer=answer)
        for label, answer in zip("ABC", ("reject", "accept", "accept"), strict=True)
    ]
    assert [[(one["Code"], one["Span"]) for one in row["annotations"]] for row in rows(chosen, *asked)] == [
        [("Urgent", "Help"), ("REFILL", "Help")],
        [("B", "Hi"), ("C", "Hi")],
    ]
