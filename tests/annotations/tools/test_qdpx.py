import zipfile

import pytest

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.annotations.tools import project_codes, project_records, refi
from pvminer_fast.errors import UserError
from tests.annotations.tools.exports import TEXT, UNIX, qdpx, selection, spans, triples, utf16


def read(path):
    return [row for _, row in project_records(path)]


@pytest.mark.parametrize(
    ("origin", "saved", "offsets"),
    [
        ("MAXQDA 24", TEXT, spans()),
        ("ATLAS.ti 25", TEXT, spans(len, UNIX)),
        ("NVivo for Mac 15", UNIX, spans(utf16, UNIX)),
        ("NVivo for Windows 12.6", TEXT, spans(utf16)),
        ("NVivo for Windows 12.6", UNIX, spans(utf16)),
    ],
)
def test_each_exporters_rule(tmp_path, origin, saved, offsets, notices):
    inside = "".join(selection(start, end, label, f"{start},{end}") for start, end, label, _ in offsets)
    assert read(qdpx(tmp_path, inside, origin, saved)) == [
        {"id": "a", "text": UNIX, "document": "Mrs Quill", "annotator": "Ana", "annotations": triples(UNIX)}
    ]
    assert not notices.text


@pytest.mark.parametrize("named", [False, True])
def test_an_included_end_is_found_and_announced(tmp_path, named, notices):
    inside = "".join(selection(start, end - 1, label, quote * named) for start, end, label, quote in spans())
    assert read(qdpx(tmp_path, inside))[0]["annotations"] == triples(UNIX)
    assert "read as code points, the end included, which fits the text better" in notices.text


@pytest.mark.parametrize(("name", "span"), [("no", "no"), ("ok", "ok"), ("no…", "no"), ("A title", "ok")])
def test_a_name_is_evidence_only_where_it_quotes(tmp_path, name, span):
    path = qdpx(tmp_path, selection(7, 9, "Work", name), text="😀😀😀 no ok go")
    assert read(path)[0]["annotations"][0]["Span"] == span


def test_coders_cases_variables_and_other_sources(tmp_path, notices):
    value = '<VariableValue><VariableRef targetGUID="{}"/><TextValue>{}</TextValue></VariableValue>'.format
    coding = '<Coding><CodeRef targetGUID="care"/></Coding>'
    inside = selection(0, 4, "drugs") + selection(0, 4, "care", user="u2") + selection(0, 4, "p") + value("v1", "N")
    sources = (
        f"<PictureSource><PictureSelection>{coding}</PictureSelection></PictureSource>"
        '<TextSource guid="B"><PlainTextContent>Yes</PlainTextContent></TextSource>'
    )
    extra = (
        '<Variables><Variable guid="v1" name="TO_PAT_YN"/><Variable guid="v2" name="site"/></Variables>'
        f'<Cases><Case guid="p" name="P1">{value("v2", "North")}<SourceRef targetGUID="b"/></Case></Cases>'
        "<Notes><Note/></Notes>"
    )
    case = {"case": "P1", "site": "North"}
    first = {"id": "a", "text": UNIX, "document": "Mrs Quill", "TO_PAT_YN": "N"} | case
    assert list(project_records(qdpx(tmp_path, inside, extra=extra, sources=sources))) == [
        (1, first | {"annotator": "Ana", "annotations": [{"Code": "Care > Drugs", "Span": "Hola", "start": 0}]}),
        (1, first | {"annotator": "Ben", "annotations": [{"Code": "Care", "Span": "Hola", "start": 0}]}),
        (3, {"id": "b", "text": "Yes", "document": "", "annotations": Unlabelled.UNCODED} | case),
    ]
    assert (
        "sources without text (1), codings of images, audio, video, PDF regions or notes (1), notes (1)" in notices.text
    )


def test_a_code_on_a_whole_source(tmp_path):
    path = qdpx(tmp_path, '<Coding><CodeRef targetGUID="care"/></Coding>', where="A.txt")
    assert read(path)[0]["annotations"] == [{"Code": "Care", "Span": UNIX, "start": 0}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inside": selection(0, 900, "care")}, "row 1: a span at 0 to 900 does not fit"),
        ({"inside": selection(0, "x", "care")}, "row 1: a text, label or offset is missing"),
        ({"inside": selection(0, 4, "absent")}, "row 1: a coding's code is not in the codebook"),
        ({"where": "relative:///beside.txt"}, "row 1: the source's plain text is not in the archive"),
        ({"where": "internal://../../beside.txt"}, "row 1: the source's plain text is not in the archive"),
        ({"prolog": '<!DOCTYPE Project [<!ENTITY a "b">]>'}, "has a DOCTYPE"),
        ({"inside": "<a>" * 60 + "</a>" * 60}, "over 50 levels"),
        ({"inside": "<a>"}, "XML is not valid"),
    ],
)
def test_refusals_name_no_source(tmp_path, change, cause):
    (tmp_path / "beside.txt").write_text("Hola")
    with pytest.raises(UserError, match=cause) as error:
        read(qdpx(tmp_path, **{"inside": ""} | change))
    assert "Quill" not in str(error.value)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_XML_BYTES", "XML unpacks to more"),
        ("MAX_SOURCE_BYTES", "row 1: the text unpacks to more"),
        ("MAX_READ_BYTES", "holds more than"),
        ("MAX_ELEMENTS", "10 elements"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(refi, limit, 10)
    with pytest.raises(UserError, match=cause):
        read(qdpx(tmp_path, ""))


def test_what_is_no_project(tmp_path):
    path = tmp_path / "study.qdpx"
    path.write_text("Hola")
    with pytest.raises(UserError, match="cannot be opened as a REFI-QDA project"):
        read(path)
    zipfile.ZipFile(path, "w").close()
    with pytest.raises(UserError, match=r"holds 0 \.qde files"):
        read(path)


def test_codes(tmp_path):
    extra = '<Cases><Case guid="greeting" name="P1"/></Cases>'
    assert project_codes(qdpx(tmp_path, "", extra=extra)) == [
        *(((name,), "") for name in ("SDOH", "Money", "Work", "Request")),
        (("Care",), "Being looked after"),
        (("Care", "Drugs"), ""),
    ]
    book = tmp_path / "codes.QDC"
    book.write_text('<q:CodeBook xmlns:q="u"><q:Codes><q:Code name="Santé"/></q:Codes></q:CodeBook>', encoding="utf-16")
    assert project_codes(book) == [(("Santé",), "")]
