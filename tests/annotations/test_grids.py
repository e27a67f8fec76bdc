"""CSV files and workbooks: which line is the header, and that no row is lost without a word."""

import inspect
import zipfile
from pathlib import Path

import openpyxl
import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.tables import read_rows
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER, edit_sheet, workbook, write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")
HEADER = ["id", "text", "Code", "Sub-code", "Span"]
LINE = ["a1", "So sorry", "SocioEmotionalBehaviour", "", "sorry"]
LURES = [
    f"You may ring, text, or write to {MARKER}.",
    "ring,text,write",
    "ring | text | write",
    "a;text;b;text",
    "id,text,Code,Span,notes",
    f"Ring, text, {MARKER}, {MARKER}",
    "Two lines\nid|text|Code",
    "text",
]


def texts(path):
    return [one.text for one in read_messages(path, None)]


def refusal(path, book=None):
    with pytest.raises(UserError) as caught:
        read_messages(path, book)
    assert "zebulon" not in str(caught.value).lower()
    return str(caught.value)


@pytest.mark.parametrize("mark", ",;\t|")
@pytest.mark.parametrize("first", ["id", "patient"])
@pytest.mark.parametrize("title", [[], [["Calls, text, letters"], []]], ids=["bare", "titled"])
def test_no_message_chooses_the_separator(tmp_path, mark, first, title):
    for lure in LURES:
        wanted = [lure, "Hi, no job, sorry."]
        lines = [*title, [first, "text"], *enumerate(wanted)]
        assert texts(write_csv(tmp_path / "a.csv", lines, delimiter=mark)) == wanted


@pytest.mark.parametrize("mark", ",;\t|")
@pytest.mark.parametrize("header", [[["id", "message"]], [["patient", "words"]], []], ids=["message", "other", "none"])
def test_no_message_stands_in_for_a_missing_header(tmp_path, mark, header):
    for lure in LURES:
        lines = [*header, ["a0", "Fine."], ["a1", lure], ["a2", "Hi, no job, sorry."]]
        assert "no header" in refusal(write_csv(tmp_path / "a.csv", lines, delimiter=mark))


@pytest.mark.parametrize("top", ["", "message\n"])
def test_a_list_of_messages_has_no_header(tmp_path, top):
    (tmp_path / "a.txt").write_text(f"{top}{LURES[0]}\nHi, no job, sorry.\n")
    assert "no header" in refusal(tmp_path / "a.txt")


def test_one_column_has_no_separator(tmp_path):
    wanted = [*LURES[:6], "Hello,"]
    (tmp_path / "a.tsv").write_text("\n".join(["text", *wanted]))
    assert texts(tmp_path / "a.tsv") == wanted


@pytest.mark.parametrize("header", ["patient, text", "Round 2, final\npatient,text", "Round 2, final\nid, text"])
def test_a_typed_header_is_found(tmp_path, header):
    (tmp_path / "a.csv").write_text(header + ("\np1, Hi\n" if ", text" in header else "\np1,Hi\n"))
    assert texts(tmp_path / "a.csv") == ["Hi"]


@pytest.mark.parametrize("prompt", ["instruction", "question"])
def test_chosen_marks_a_header(tmp_path, prompt):
    (row,) = read_rows(write_csv(tmp_path / "a.csv", [["Pairs"], [prompt, "chosen"], ["Why?", "So."]], delimiter=";"))
    assert row.cells == {prompt: "Why?", "chosen": "So."}


def test_a_name_that_is_not_ours_is_never_quoted(tmp_path):
    assert "columns 2 and 3" in refusal(write_csv(tmp_path / "a.csv", [["text", MARKER, MARKER], ["a", "b", "c"]]))


@pytest.mark.parametrize(
    "content",
    [
        f'id\ttext\na1\t"{MARKER}\na2\tFine.\na3\tI am 6ft 1"\na4\tOk\n',
        f'id,text\na1,"{MARKER}\na2,Fine, thanks.\n\na3,I am 6ft 1"\n',
        f'text;Code;Span\n"{MARKER};;\nI am 6ft 1";;\n',
    ],
)
def test_a_stray_quote_swallows_no_rows(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert "line 2: a quote" in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize("mark", ",;\t")
def test_messages_of_several_lines_are_not_taken_for_rows(tmp_path, mark):
    wanted = ["Hi,\nno job, sorry.", "It costs\n1,200", "To do:\n1, ring\n2, write", "Hi;\n\nBye;", "Dose\n2,5 mg"]
    assert texts(write_csv(tmp_path / "a.csv", [["id", "text"], *enumerate(wanted)], delimiter=mark)) == wanted


def save(path, lines, **sheets):
    book = workbook(lines)
    for name, own in sheets.items():
        sheet = book.create_sheet(name)
        for line in own:
            sheet.append(line)
    book.save(path)
    return path


@pytest.mark.parametrize("header", [["id", "message", *HEADER[2:]], ["id", "Message"], ["message"]])
def test_a_sheet_of_messages_under_another_header_is_not_skipped(tmp_path, header):
    path = save(tmp_path / "a.xlsx", [HEADER, LINE], Zebulon=[header, LINE[: len(header)]])
    assert "sheet 2 seems to hold messages" in refusal(path)


@pytest.mark.parametrize(
    "other",
    [
        [["Column", "Meaning"], ["id", "a number"], ["text", "what was written"]],
        [["text", "what was written"], ["Code", "its label"], ["Span", "the words"]],
        [["Column", "Type"], ["id", "text"], ["text", "text"], ["Span", "text"]],
        [["Code", "Sub-code", "Definition"], ["SDOH", "", "Living conditions"]],
        [["a2", MARKER]],
    ],
)
def test_a_legend_is_no_data_and_each_skipped_sheet_is_announced(tmp_path, notices, other):
    assert texts(save(tmp_path / "a.xlsx", [HEADER, LINE], Zebulon=other, Empty=[])) == ["So sorry"]
    assert notices.messages == [
        f"{tmp_path / 'a.xlsx'}: only sheet 1 is read. Sheet 2 has no header with a `text` column, or is a legend."
    ]


@pytest.mark.parametrize("column", [0, 1, 2, 3, 4])
def test_a_formula_without_a_value_is_no_blank(tmp_path, column):
    path = save(tmp_path / "a.xlsx", [HEADER, LINE, ["=A2" if at == column else cell for at, cell in enumerate(LINE)]])
    assert f"row 3: `{HEADER[column]}` is a formula without a saved value" in refusal(path, BOOK)


def test_a_row_of_nothing_but_formulas_is_no_empty_row(tmp_path):
    assert "row 3: " in refusal(save(tmp_path / "a.xlsx", [HEADER, LINE, ["=A2"] * 5]))


@pytest.mark.parametrize(("value", "text"), [(b"<v>Fine</v>", "Fine"), (b"<v></v>", "")])
def test_a_formula_with_a_value_is_read(tmp_path, value, text):
    path = save(tmp_path / "a.xlsx", [["id", "text"], ["a1", "=C1"]])
    xml = zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
    cell = xml[xml.index(b'<c r="B2"') : xml.index(b"</row></sheetData>")]
    assert texts(edit_sheet(path, cell, b'<c r="B2" t="str"><f>C1</f>' + value + b"</c>")) == [text]


WRITERS = [lambda at, lines: save(at / "a.xlsx", lines), lambda at, lines: write_csv(at / "a.csv", lines)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_spreadsheets_error_is_refused_only_where_it_is_read(tmp_path, write):
    assert "row 2: `text` is the spreadsheet error `#NAME?`" in refusal(write(tmp_path, [HEADER, ["a1", "#NAME?"]]))
    path = write(tmp_path, [HEADER, [*LINE[:2], "#N/A", "#N/A", "#N/A"]])
    assert "row 2: `Code` is the spreadsheet error `#N/A`" in refusal(path, BOOK)
    assert texts(path) == ["So sorry"]
    path = write(tmp_path, [[*HEADER, "notes", "sum"], [*LINE[:3], "#N/A", LINE[4], "#REF!", "=A1"]])
    assert read_messages(path, BOOK)[0].triples == (("SocioEmotionalBehaviour", "None", "sorry"),)


def test_openpyxl_still_opens_a_streamed_sheets_xml_by_a_private_name(tmp_path):
    book = openpyxl.load_workbook(save(tmp_path / "a.xlsx", [HEADER]), read_only=True)
    assert not inspect.signature(book.active._get_source).parameters
    with book.active._get_source() as source:
        assert b"<sheetData>" in source.read()
    book.close()


@pytest.mark.parametrize("folder", [False, True])
def test_the_users_own_sample_comes_before_ours(tmp_path, monkeypatch, folder):
    import datasets

    monkeypatch.chdir(tmp_path)
    assert len(texts("sample")) == 120
    assert "no such file" in refusal("./sample")
    rows = [{"text": "Mine"}]
    datasets.Dataset.from_list(rows).save_to_disk("sample") if folder else write_jsonl(Path("sample"), rows)
    from_config = load_config("demo", ["data.train=./sample"]).data.train
    assert [texts(path) for path in ("./sample", Path("./sample"), from_config)] == [["Mine"]] * 3


@pytest.mark.parametrize("write", WRITERS)
def test_rows_above_the_header_are_announced(tmp_path, notices, write):
    path = write(tmp_path, [LINE, [], HEADER, ["a2", "Noted."]])
    assert texts(path) == ["Noted."]
    assert notices.messages == [f"{path}: the header is row 3, and what stands above it is skipped."]


def test_hidden_sheets_are_announced(tmp_path, notices):
    book = workbook([HEADER, LINE])
    book.copy_worksheet(book.active).sheet_state = "hidden"
    book.save(path := tmp_path / "a.xlsx")
    assert texts(path) == ["So sorry"]
    assert notices.messages == [f"{path}: 1 hidden sheet(s) are skipped."]


def test_in_one_column_only_a_quoted_blank_is_a_message(tmp_path, notices):
    (path := tmp_path / "a.csv").write_text('text\nOne\n  \n\n""\nThree\n')
    assert texts(path) == ["One", "", "Three"]
    assert notices.messages == [f"{path}: 1 of 3 messages have a blank text."]
