import copy
import itertools
import random
from pathlib import Path

import pytest

from pvminer_fast.annotations.tools import from_exports, project_codes, project_records
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, rows


@pytest.mark.parametrize(
    "record",
    [
        {"text": "Hi", "annotations": [{"Code": "A", "Sub-code": "B", "Span": "Hi", "start": 0}], "data": {}},
        {"text": "Hi", "annotations": [], "label": [], "_input_hash": 1, "_task_hash": 2},
        {"Text": "Hi", "code": "A", "SPAN": "Hi", "annotator": 1, "annotation_id": 2, "lead_time": 3},
        {"query": "Hi", "answer": "accept", "text": "Hi", "spans": []},
        {"prompt": "Hi", "chosen": "a", "rejected": "b", "data": {}},
        {"text": "Hi", "label": "urgent", "meta": {"patient": 1}},
        {"text": "Hi", "label": ["urgent"], "id": 1},
        {"text": "Hi", "labels": [], "id": 1},
        {"text": "Hi", "data": {"patient": 1}},
        {"text": "Hi", "answer": "accept"},
        {"id": "1", "output": "{}", "data": {}},
        {"id": "1", "text": "Hi", "annotator": "1", "annotation_id": "2", "lead_time": "3.5"},
        {},
        "Hi",
    ],
)
def test_other_rows_pass_untouched(record):
    assert [row is record for row in rows(record, record)] == [True, True]


def test_other_rows_are_not_read_ahead():
    numbers = itertools.count(1)
    records = from_exports(Path("endless.jsonl"), ((number, {"text": "Hi"}) for number in numbers), None)
    assert (next(records), next(numbers)) == ((1, {"text": "Hi"}), 2)


def test_other_paths_are_no_projects(tmp_path):
    (tmp_path / "notes.txt").write_text("Hi")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "absent", tmp_path / ("x" * 300)):
        assert (project_records(path), project_codes(path)) == (None, None)


_REGION = {"id": "r", "to_name": "t", "value": {"start": 0, "end": 4, "text": "Hola", "labels": ["A"]}}
_SPAN = {"start": 0, "end": 4, "label": "A", "token_start": 0, "token_end": 0}


@pytest.mark.parametrize(
    "good",
    [
        {"id": 1, "data": {"text": TEXT}, "annotations": [{"completed_by": 1, "result": [_REGION]}]},
        {"id": 1, "text": TEXT, "label": [_REGION["value"]], "annotator": 1, "annotation_id": 1, "lead_time": 1.0},
        {"id": 1, "text": TEXT, "label": [[0, 4, "A"]], "Comments": []},
        {"text": TEXT, "spans": [_SPAN], "tokens": [{"text": "Hola"}], "answer": "accept", "meta": {"a": 1}},
    ],
)
def test_a_damaged_row_is_read_or_refused_without_being_quoted(good):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        node = bad = copy.deepcopy(good)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.25:
                break
            node = node[key]
        node[key] = rng.choice([None, TEXT, -1, 1.5, 10**30, float("inf"), True, [], {}, [TEXT], {TEXT: [1]}, [[]]])
        try:
            read = rows(good, bad)
        except UserError as error:
            refused += 1
            assert "export.json" in str(error)
            assert "rent" not in str(error)
        else:
            assert read[0]["annotations"] == [{"Code": "A", "Span": "Hola", "start": 0}]
    assert refused > 30
