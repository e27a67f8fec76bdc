"""Data that a program holds gives the same messages as the same rows in a file."""

import io

import datasets
import numpy as np
import pandas as pd
import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.tables import read_rows
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER, triple, write_jsonl

BOOK = Codebook.load("pv-miner")
ROWS = [
    {"id": 1, "TO_PAT_YN": "N", "text": "No job.", "annotations": [triple("SDOH", "EconomicStability", "No job.")]},
    {"id": 2, "TO_PAT_YN": None, "text": "So sorry", "annotations": [triple("SocioEmotionalBehaviour", None, "sorry")]},
    {"id": None, "TO_PAT_YN": "Y", "text": "Noted.", "annotations": []},
]
TEXTS = ["First", None, "", "Fourth", " \n"]


@pytest.mark.parametrize(
    "hold",
    [
        list,
        iter,
        pd.Series,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).set_index("id"),
        lambda rows: pd.DataFrame(rows).set_index("id", drop=False),
        lambda rows: [row | {"id": np.float32(row["id"]) if row["id"] else pd.NaT} for row in rows],
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_pandas(),  # each list becomes an array
        lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    ],
)
def test_rows_in_memory_are_the_rows_of_a_file(tmp_path, hold):
    expected = read_messages(write_jsonl(tmp_path / "a.jsonl", ROWS), BOOK)
    assert [one.id for one in expected] == ["1", "2", "message 3"]
    assert read_messages(hold(ROWS), BOOK) == expected


@pytest.mark.parametrize(
    "hold",
    [
        lambda folder: TEXTS,
        lambda folder: np.array(TEXTS),
        lambda folder: pd.Series(TEXTS, name="body", dtype="string"),
        lambda folder: pd.DataFrame({"text": TEXTS, "sent": pd.NaT}),
        lambda folder: datasets.Dataset.from_dict({"text": TEXTS})["text"],
        lambda folder: write_jsonl(folder / "a.jsonl", [{"text": text} for text in TEXTS]),
        lambda folder: (
            pd.Series(TEXTS, name="text").str.strip().to_csv(folder / "a.csv", index=False) or folder / "a.csv"
        ),
    ],
)
def test_a_blank_text_to_predict_keeps_its_place(tmp_path, hold):
    found = [(one.id, one.text) for one in read_messages(hold(tmp_path), None)]
    assert found == [(f"message {at}", text) for at, text in enumerate(["First", "", "", "Fourth", ""], 1)]


def test_an_empty_row_between_annotated_ones_is_no_message_for_any_reader():
    rows = [ROWS[0], dict.fromkeys(ROWS[0]), ROWS[2]]
    assert [[one.id for one in read_messages(rows, book)] for book in (BOOK, None)] == [["1", "message 2"]] * 2


def test_a_series_keeps_its_named_index_and_a_name_of_ours():
    (row,) = read_rows(pd.DataFrame({"id": [7], "output": ["{}"]}).set_index("id")["output"])
    assert row.cells == {"id": 7, "output": "{}"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "the given data has no rows"),
        ([MARKER, [MARKER]], "the given data, row 2: a row must be"),
        ([MARKER, {"text": MARKER, "TO_PAT_YN": MARKER}], "the given data, row 2: `TO_PAT_YN`"),
        (pd.DataFrame([[MARKER, MARKER]], columns=["text", "text"]), "two columns are named `text`"),
        ({"text": [MARKER]}, "is of type dict"),
        ({MARKER}, "is of type set"),
        (io.StringIO(MARKER), "is of type StringIO"),
        (None, "is of type NoneType"),
    ],
)
def test_bad_data_is_named_and_never_quoted(data, cause):
    with pytest.raises(UserError, match=cause) as caught:
        read_messages(data, None)
    assert "Zebulon" not in str(caught.value)
