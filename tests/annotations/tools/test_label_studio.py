import pytest

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, rows, spans, triples, utf16


def region(start, end, label, quote, tag="body"):
    value = {"start": start, "end": end, "text": quote, "labels": [label]}
    return {"id": f"{tag}{start}-{end}", "to_name": tag, "type": "labels", "value": value}


def task(*results, data=None):
    return {"id": 7, "data": data or {"text": TEXT}, "annotations": [{"completed_by": 3, "result": list(results)}]}


@pytest.mark.parametrize("count", [len, utf16, lambda text: len(text.replace("\r\n", "\n"))])
def test_quotes_settle_the_counting_and_the_text_field(count, notices):
    data = {"subject": "Rent", "message": TEXT, "patient": 12, "id": "m1", "tags": ["a"]}
    assert rows(task(*(region(*span) for span in spans(count)), data=data)) == [
        {"id": "7", "text": TEXT, "subject": "Rent", "patient": 12, "data_id": "m1", "annotator": "3"}
        | {"annotations": triples()}
    ]
    assert not notices.text


def test_a_quote_has_its_line_ends_escaped():
    (row,) = rows(task(region(2, 12, "A", " b\\n\\nc d e "), data={"text": "aa b\r\nc d e f"}))
    assert row["annotations"] == [{"Code": "A", "Span": "b\r\nc d e", "start": 3}]


def test_a_quote_that_is_not_there_is_refused():
    with pytest.raises(UserError, match=r"export.json, row 1: a span at 0 to 4 does not hold the text") as error:
        rows(task(region(0, 4, "A", "rent")))
    assert "rent" not in str(error.value)


def test_only_a_submitted_annotation_can_have_no_triples():
    people = [
        {"completed_by": {"id": 1, "email": "a@example.org"}, "result": []},
        {"completed_by": 2, "was_cancelled": True, "result": [region(*spans()[0])]},
        {"completed_by": 3, "last_action": "rejected", "result": [region(*spans()[0])]},
    ]
    predicted = {"id": 8, "data": {"text": "Hi"}, "annotations": [], "predictions": [{"result": [region(*spans()[0])]}]}
    read = rows({"data": {"text": "Hi"}}, task() | {"annotations": people}, predicted)
    assert [(row.get("id"), row.get("annotator"), row["annotations"]) for row in read] == [
        (None, None, Unlabelled.SKIPPED),
        ("7", "a@example.org", []),
        ("7", "2", Unlabelled.SKIPPED),
        ("7", "3", Unlabelled.SKIPPED),
        ("8", None, Unlabelled.SKIPPED),
    ]


def test_hierarchies_are_joined_and_the_rest_is_counted(notices):
    first, second = region(0, 4, "Social", "Hola"), region(*spans()[0])
    choice = first | {"type": "choices", "value": {"start": 0, "end": 4, "choices": ["Greeting"]}}
    second["value"] |= {"labels": None, "taxonomy": [["Care", "Drugs"]]}
    others = [{"type": "relation"}, {"value": {"text": ["a note"]}}, {"value": {"choices": ["Urgent"]}}]
    (row,) = rows(task(choice, first, second, *others))
    assert row["annotations"] == triples(TEXT, [("Social > Greeting", "Hola"), ("Care > Drugs", "refill my inhaler")])
    assert "relations (1), comments, ratings and other values without a label (1), labels of a whole" in notices.text


def test_without_spans_a_choice_labels_the_whole_text():
    (row,) = rows(task({"value": {"choices": ["Urgent", "Refill"]}}, data={"body": " Help now.\n"}))
    assert row["annotations"] == [{"Code": code, "Span": "Help now.", "start": 1} for code in ("Urgent", "Refill")]


def test_several_text_fields_need_a_name(notices):
    data = {"subject": "Rent", "body": TEXT}
    both = task(region(0, 4, "A", "Rent", "subject"), region(0, 4, "B", "Hola"), data=data)
    for record in ({"data": data}, both):
        with pytest.raises(UserError, match=r"2 fields .* `data.columns.text`"):
            rows(record)
    assert rows({"data": data}, text_key="Body")[0]["text"] == TEXT
    assert rows(both, text_key="body")[0]["annotations"] == [{"Code": "B", "Span": "Hola", "start": 0}]
    assert "spans in another field (1)" in notices.text
    with pytest.raises(UserError, match="spans are not in the field"):
        rows(task(region(0, 4, "B", "Hola"), data=data), text_key="subject")


def test_an_annotation_of_only_a_comment_is_uncoded():
    assert rows(task({"value": {"text": ["Unsure"]}}))[0]["annotations"] is Unlabelled.UNCODED


def test_a_link_is_not_taken_for_the_message():
    with pytest.raises(UserError, match="hold links to files"):
        rows(task({"value": {"choices": ["Urgent"]}}, data={"text": "/data/upload/1/note.txt"}))


def test_json_min():
    done = {"id": 7, "body": TEXT, "annotator": 3, "annotation_id": 9, "lead_time": 2.5, "created_at": "2026"}
    read = rows(
        done | {"id": 6, "annotator": None, "annotation_id": None},
        done | {"label": [region(*span)["value"] for span in spans()]},
        done | {"annotator": 4},
    )
    assert read == [
        {"id": "6", "text": TEXT, "annotations": Unlabelled.SKIPPED},
        {"id": "7", "text": TEXT, "annotator": "3", "annotations": triples()},
        {"id": "7", "text": TEXT, "annotator": "4", "annotations": []},
    ]
    with pytest.raises(UserError, match="JSON-MIN does not tell a choice from data"):
        rows(done | {"urgency": "High"})
