import pytest

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.annotations.tools import brat, project_codes, project_records
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, UNIX, spans, triples, utf16


def read(folder, text, standoff, encoding="utf-8"):
    (folder / "Mrs Quill.txt").write_bytes(text.encode(encoding))
    (folder / "Mrs Quill.ann").write_bytes(standoff.encode(encoding))
    return [row for _, row in project_records(folder)]


@pytest.mark.parametrize(("saved", "encoding"), [(TEXT, "utf-8"), (UNIX, "utf-8-sig"), (TEXT, "utf-16")])
@pytest.mark.parametrize("counted", [TEXT, UNIX, "\ufeff" + TEXT])
@pytest.mark.parametrize("count", [len, utf16])
def test_files_as_they_are_saved(tmp_path, saved, encoding, counted, count, notices):
    lines = [
        f"T{at}\t{label} {start} {end}\t{quote}\r\n"
        for at, (start, end, label, quote) in enumerate(spans(count, counted))
    ]
    assert read(tmp_path, saved, "".join(lines), encoding) == [
        {"text": UNIX, "document": "Mrs Quill", "folder": "", "annotations": triples(UNIX)}
    ]
    assert not notices.text


def test_fragments_attributes_and_the_rest(tmp_path, notices):
    standoff = (
        "A1\tKind T1 Pain\nT1\tSymptom 0 4;14 18\tleft knee\nT2\tSymptom 19 24\thurts\nA2\tNegated T2\n\n"
        "R1\tOf Arg1:T1 Arg2:T2\n*\tEquiv T1 T2\nE1\tSymptom:T2\nA3\tUnsure E1\n#1\tAnnotatorNotes T1\tAsk her\n"
    )
    assert read(tmp_path, "left or right knee hurts", standoff)[0]["annotations"] == [
        {"Code": "Symptom > Pain", "Span": "left", "start": 0},
        {"Code": "Symptom > Pain", "Span": "knee", "start": 14},
        {"Code": "Symptom > Negated", "Span": "hurts", "start": 19},
    ]
    assert "1 discontinuous span(s)" in notices.text
    assert "relations (2), events (1), notes (1), attributes of anything but a span (1)" in notices.text


def test_nested_folders_and_unlabelled_documents(tmp_path):
    for name, text in {"a/1.txt": "Hi", "a/1.ann": "", "b/1.txt": "Yes", "a/._1.ann": "\0", ".git/2.txt": "No"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(project_records(tmp_path)) == [
        (1, {"text": "Hi", "document": "a/1", "folder": "a", "annotations": Unlabelled.UNCODED}),
        (2, {"text": "Yes", "document": "b/1", "folder": "b", "annotations": Unlabelled.SKIPPED}),
    ]


@pytest.mark.parametrize(
    ("standoff", "cause"),
    [
        ("\nT1\tA 0 4\trent", "the span on line 2 of the .ann file at 0 to 4 does not hold the text"),
        ("T1\tA 0 4\tHola\nThe rent", "line 2 of the .ann file is not in brat's standoff format"),
        ("T1\tA 0 4\tHola\nT1\tB 0 4\tHola", "line 2 of the .ann file repeats the id"),
        ("#" * 201, "the .ann file is not a plain file of at most"),
    ],
)
def test_refusals_name_no_document(tmp_path, monkeypatch, standoff, cause):
    monkeypatch.setattr(brat, "MAX_FILE_BYTES", 200)
    with pytest.raises(UserError, match=f"row 1: {cause}") as error:
        read(tmp_path, TEXT, standoff)
    assert "Quill" not in str(error.value)
    assert "rent" not in str(error.value)


def test_annotations_without_their_text_are_refused(tmp_path):
    (tmp_path / "1.ann").touch()
    with pytest.raises(UserError, match=r"row 1: an \.ann file has no \.txt file"):
        project_records(tmp_path)


def test_codes(tmp_path):
    conf = tmp_path / "annotation.conf"
    conf.write_text(
        "# types\r\n[entities]\r\n!Care\r\n\tDrug\r\n\tVisit\r\n---\r\nSDOH\r\n[relations]\r\n<PAID>=Drug|SDOH\r\n"
        "Of\tArg1:Drug, Arg2:Visit\r\n[attributes]\r\nCost\tArg:<PAID>, Value:Low|High\r\nUnsure Arg:<EVENT>\r\n"
        "[events]\r\nFall\tWhere:Visit\r\n"
    )
    paths = "Care Care/Drug Care/Drug/Low Care/Drug/High Care/Visit SDOH SDOH/Low SDOH/High Fall Fall/Unsure"
    assert project_codes(tmp_path) == project_codes(conf) == [(tuple(path.split("/")), "") for path in paths.split()]
