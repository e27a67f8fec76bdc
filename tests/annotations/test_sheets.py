"""Which rows are one message, and what happens where two of them disagree."""

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER, triple, write_csv

BOOK = Codebook.load("pv-miner")
TEXT = f"Hi, this is {MARKER}. No job. Sorry. Sorry."
HI, JOB = ("PartnershipPatient", "salutation", "Hi"), ("SDOH", "EconomicStability", "No job.")
SORRY, NOTHING = ("SocioEmotionalBehaviour", "None", "Sorry."), ("", "", "")


def sheet(*rows, by=None):
    """From the id and triple of each row, with the annotator where `by` names that column."""
    return [{"id": row[0], "text": TEXT, **triple(*row[1]), **({by: row[2]} if by else {})} for row in rows]


def triples(rows):
    return [one.triples for one in read_messages(rows, BOOK)]


def refusal(rows):
    with pytest.raises(UserError) as caught:
        read_messages(rows, BOOK, strict=False)
    assert "Zebulon" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("between", [[], [{"id": 9, "text": "Noted.", **triple(*NOTHING)}]])
def test_an_id_that_numbers_the_rows_is_refused(between):
    first, second = sheet((1, HI), (2, JOB))
    found = refusal([first, *between, second])
    assert f"row {2 + len(between)}: conflicts with row 1" in found
    assert "`id` seems to number the rows" in found
    assert triples([first | {"id": None}, second | {"id": None}]) == [(HI, JOB)]


def test_equal_texts_under_their_own_ids_stay_apart():
    assert triples(sheet((1, HI), (1, JOB), (2, JOB))) == [(HI, JOB), (JOB,)]
    assert triples(sheet((1, JOB), (2, JOB))) == [(JOB,), (JOB,)]
    other = (*HI[:2], JOB[2])  # in a sheet of one label for each message, two far apart may disagree
    first, last = sheet((1, JOB), (3, other))
    assert triples([first, {"id": 2, "text": "Noted.", **triple(*NOTHING)}, last]) == [(JOB,), (), (other,)]


def test_repeated_rows_count_once_and_two_mentions_twice():
    assert triples(sheet((1, HI), (1, JOB)) * 2) == [(HI, JOB)]
    assert triples(sheet((1, SORRY)) * 4) == [(SORRY, SORRY)]


def test_a_repeated_row_of_annotated_text_counts_once_unless_it_conflicts():
    row = {"id": 1, "text": TEXT, "annotations": [triple(*HI), triple(*JOB)]}
    assert triples([row, row, row | {"annotations": row["annotations"][::-1]}]) == [(HI, JOB)]
    assert "row 2: conflicts with an earlier row" in refusal([row, row | {"annotations": []}])


@pytest.mark.parametrize("column", ["annotator", "Coder ID", "rater_name", "Annotated by"])
@pytest.mark.parametrize("name", [1, None])
def test_annotators_who_agree_count_once_and_others_conflict(column, name):
    rows = [(name, SORRY, MARKER), (name, JOB, ""), (name, JOB, "B"), (name, SORRY, "B")]
    assert triples(sheet(*rows, by=column)) == [(SORRY, JOB)]
    for other in (HI, NOTHING):
        assert "row 3: conflicts with row 1" in refusal(sheet(*rows[:2], (name, other, "B"), by=column))


def test_an_unrelated_code_column_merges_no_rows(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["text", "code"], ["Noted.", "J45"], ["Noted.", "M54"], ["", "R05"]])
    assert [one.text for one in read_messages(path, None)] == ["Noted.", "Noted.", ""]
    assert "no `Span` column" in refusal(path)


def test_blank_texts_of_a_sheet_to_predict_stay_apart():
    rows = [{"text": text, "Code": "", "Span": "", "sent": 1} for text in ("", "Noted.", "", "")]
    assert [one.text for one in read_messages(rows, None)] == ["", "Noted.", "", ""]


def test_label_studios_sheet_is_named():
    assert "sheet from Label Studio" in refusal([{"text": MARKER, "label": [], "annotation_id": 1, "lead_time": 2.5}])


@pytest.mark.parametrize("name", [1, None])
def test_rows_whose_quotes_were_autocorrected_are_one_message(name):
    first, second = sheet((name, HI), (name, JOB))
    assert triples([first | {"text": f"{TEXT} I can't."}, second | {"text": f"{TEXT} I can\u2019t. "}]) == [(HI, JOB)]


def test_a_row_that_only_introduces_the_message_is_no_annotator():
    assert triples(sheet((1, NOTHING, ""), (1, JOB, "A"), by="annotator")) == [(JOB,)]
