import pytest
import regex

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, rows, spans, triples, utf16


def labelled(count):
    return {"id": 2, "text": TEXT, "patient": "p1", "label": [list(span[:3]) for span in spans(count)]}


def test_offsets_are_utf16_units_and_an_empty_list_is_uncoded(notices):
    assert rows({"id": 1, "text": "Hi", "label": []}, labelled(utf16)) == [
        {"id": "1", "text": "Hi", "annotations": Unlabelled.UNCODED},
        {"id": "2", "text": TEXT, "patient": "p1", "annotations": triples()},
    ]
    assert not notices.text


@pytest.mark.parametrize(
    ("unit", "count"), [("code points", len), ("grapheme clusters", lambda text: len(regex.findall(r"\X", text)))]
)
def test_another_counting_is_taken_aloud(unit, count, notices):
    assert rows(labelled(count))[0]["annotations"] == triples()
    assert f"read as {unit}, which fits the text better than doccano's usual UTF-16 units" in notices.text


def test_a_counting_that_nothing_confirms_is_announced(notices):
    (row,) = rows({"text": "😀😀😀 no ok go", "label": [[7, 9, "A"]]})
    assert row["annotations"] == [{"Code": "A", "Span": "no", "start": 4}]
    assert "nothing in the export rules out" in notices.text


def test_a_span_inside_a_word_is_kept_and_announced(notices):
    assert rows({"text": "inhalers", "label": [[0, 7, "A"]]})[0]["annotations"][0]["Span"] == "inhaler"
    assert "1 row(s), first row 1, have a span that begins or ends inside a word" in notices.text


def test_a_span_past_the_text_is_refused():
    with pytest.raises(UserError, match="row 1: a span at 0 to 9 does not fit in the text"):
        rows({"text": "Hi", "label": [[0, 9, "A"]]})


def test_relation_projects(notices):
    entities = [{"label": label, "start_offset": start, "end_offset": end} for start, end, label, _ in spans(utf16)]
    (row,) = rows({"text": TEXT, "entities": entities, "relations": [{"from_id": 1}], "Comments": [{}, {}]})
    assert row == {"text": TEXT, "annotations": triples()}
    assert "relations (1), comments (2)" in notices.text


def test_early_versions_name_users_and_approvers():
    one = {"id": 1, "text": "Hi you", "meta": {"patient": 5}, "annotation_approver": "admin", "annotations": []}
    labels = [{"label": 12, "start_offset": 0, "end_offset": end, "user": user} for user, end in ((1, 2), (2, 6))]
    assert [
        (row.get("annotator"), row["patient"], row["annotations"]) for row in rows(one, one | {"annotations": labels})
    ] == [
        (None, 5, []),
        ("1", 5, [{"Code": "12", "Span": "Hi", "start": 0}]),
        ("2", 5, [{"Code": "12", "Span": "Hi you", "start": 0}]),
    ]


@pytest.mark.parametrize("text", [{"text": "Help. ", "Comments": []}, {"data": "Help. "}])
def test_classification(text):
    assert rows({"id": 1, "label": ["Urgent"]} | text)[0]["annotations"] == [
        {"Code": "Urgent", "Span": "Help.", "start": 0}
    ]
