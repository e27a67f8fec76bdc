import json
import tracemalloc
from decimal import Decimal
from itertools import product
from unittest import mock

import pyarrow.parquet
import pytest

from pvminer_fast.annotations import tables
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from pvminer_fast.files import text_files
from tests.annotations.support import MARKER, answer, edit_sheet, triple, workbook, write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")
TEXT = 'Hi; I can\u2019t pay, the caf\u00e9 "closed".\nSorry'
TRIPLES = (("SDOH", "EconomicStability", "I can\u2019t pay"), ("SocioEmotionalBehaviour", "None", "Sorry"))
CLEAN = [("7", TEXT, TRIPLES, "N"), ("8", "NA", (), "Y")]
ROWS = [{"id": i, "text": t, "annotations": [triple(*one) for one in a], "TO_PAT_YN": d} for i, t, a, d in CLEAN]
HEADER = ["id", "text", "TO_PAT_YN", "Code", "Sub-code", "Span"]
SHEET = [HEADER, *([7, TEXT, "N", *one] for one in TRIPLES), [8, "NA", "Y", None, None, None]]
UNTIDY = [
    ["Coding round 2, final"],
    [],
    [" ID", "Text ", "to pat yn", "CODE", "sub_code", "span", "notes"],
    [7.0, TEXT, "no", " sdoh", "economic stability", "i can't  pay ", "unsure"],
    [None, None, None, "SocioEmotionalBehaviour", "NA", "Sorry"],
    [None] * 6,
    [8.0, "NA", "y", "None", None, None],
]


def read(path, **options):
    return [(one.id, one.text, one.triples, one.direction) for one in read_messages(path, BOOK, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("lines", [SHEET, UNTIDY], ids=["clean", "untidy"])
def test_a_sheet_as_csv(tmp_path, lines, encoding, delimiter):
    assert read(write_csv(tmp_path / "a.csv", lines, encoding, delimiter)) == CLEAN


@pytest.mark.parametrize("lines", [SHEET, UNTIDY], ids=["clean", "untidy"])
def test_a_sheet_as_xlsx_behind_a_page_of_notes(tmp_path, lines):
    book = workbook(lines)
    book.create_sheet("Notes", 0).append(["How we coded"])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == CLEAN


def test_merged_cells_hold_for_every_row_that_they_cover(tmp_path):
    lines = [HEADER[1:], ["Hi. Bye.", "N", "PartnershipPatient", "salutation", "Hi."], [*[None] * 3, "signoff", "Bye."]]
    book = workbook(lines)
    for cells in ("A2:A3", "C2:C3"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    both = (("PartnershipPatient", "salutation", "Hi."), ("PartnershipPatient", "signoff", "Bye."))
    assert read(tmp_path / "a.xlsx") == [("message 1", "Hi. Bye.", both, "N")]


def test_annotated_text_in_every_file_type(tmp_path):
    import datasets

    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=2), encoding="utf-16")
    write_csv(
        tmp_path / "a.csv",
        [ROWS[0], *((row | {"annotations": json.dumps(row["annotations"])}).values() for row in ROWS)],
    )
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert [read(path) for path in tmp_path.iterdir()] == [CLEAN] * 5


@pytest.mark.parametrize("space", [" ", "", "\t", "\xa0"])
def test_the_authors_layout_keeps_its_prompt_and_direction(tmp_path, space):
    query = f"TO_PAT_YN: Y means provider.\nTO_PAT_YN:{space}N (patient)\n{TEXT}"
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 7, "query": query, "answer": answer(*TRIPLES), "context": TEXT}])
    assert read(path) == CLEAN[:1]
    assert read_messages(path, BOOK)[0].query == query


@pytest.mark.parametrize("column", ["prompt", "query"])
def test_an_instruction_is_not_held_again_for_each_row(tmp_path, monkeypatch, column):
    monkeypatch.setattr(limits, "STREAM_BYTES", 0)
    instruction, config = " ".join(map(str, range(10_000))), load_config("demo")
    rest = {"chosen": "a", "rejected": "b"} if column == "prompt" else {"answer": answer()}
    path = write_jsonl(tmp_path / "a.jsonl", [{column: f"{instruction} {row}", **rest} for row in range(200)])
    tracemalloc.start()
    examples = read_examples(path, config)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert [one.prompt[0]["content"] for one in examples] == [f"{instruction} {row}" for row in range(200)]


@pytest.mark.parametrize(
    "text",
    [
        "\U0001f60a\U0001f64f\U0001f48a" * 9,
        "\u6211\u5f88\u75db ok",
        "\u00c3\u00a9 \u00b5g",
        "a\u2028b",
        "<i>$\\x$\u75db",
    ],
)
def test_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    (tmp_path / "a.jsonl").write_bytes(json.dumps({"text": text}, ensure_ascii=False).encode())
    assert read_messages(tmp_path / "a.jsonl", None)[0].text == text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"annotations": [triple(MARKER, "None", "x")]}, "Code is not in the codebook"),
        ({"annotations": [triple("SDOH", "EconomicStabilty", MARKER)]}, "Did you mean EconomicStability"),
        ({"annotations": [triple("SDOH", "", MARKER)]}, "Sub-code is missing"),
        ({"annotations": [triple("CareCoordinationPatient", "", MARKER)]}, "TO_PAT_YN is Y"),
        ({"annotations": [triple("SDOH", "EconomicStability", "")]}, "no `Span`"),
        ({"annotations": MARKER}, "not valid JSON"),
        ({"annotations": None}, r"Write \[\]"),
        ({"annotations": [MARKER]}, "must be an object"),
        ({"TO_PAT_YN": MARKER}, "Y, N or blank"),
        ({"id": "7"}, "same `id`"),
        ({"text": " "}, "blank"),
        ({"text": [MARKER]}, "must be text"),
        ({"text": MARKER + "\ud83d"}, "half of a character"),
        ({"text": MARKER * 100_000}, "1,000,000 characters"),
    ],
)
def test_a_bad_row_is_named_and_never_quoted(tmp_path, change, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [ROWS[0], ROWS[1] | {"text": MARKER} | change])
    with pytest.raises(UserError, match=rf"a\.jsonl, row 2: .*{cause}") as caught:
        read(path)
    assert "Zebulon" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f'\n\n{{"text": "{MARKER}', "row 3: not valid JSON"),
        ("a.jsonl", "[" * 100_000, "row 1: nested too deeply"),
        ("a.jsonl", '{"text": "a", "format_version": 2}', "format version 2"),
        ("a.jsonl", "", "no rows"),
        ("a.csv", f"message\n{MARKER}", "no header"),
        ("a.csv", "text,Text\na,b", "two columns"),
        ("a.csv", f"text,Code,Span\n{MARKER}, and more,SDOH,x", "row 2: more cells than headers"),
        ("a.csv", f'text,Code,Span\n"{MARKER},,\nNext message,,\n', "never closed"),
        ("a.csv", f"id,text,Code,Span\n1,{MARKER},,\n1,Other,,", "row 3: `text` differs"),
        ("a.csv", f"text,Code,Span\n{MARKER},,\n,SocioEmotionalBehaviour,Sorry", "row 3: `text` is blank"),
        ("a.xlsx", MARKER, "cannot be opened"),
        ("a.parquet", MARKER, "cannot be opened"),
        ("a.csv", "text,format_version\na,2.0", "format version 2"),
        ("a.csv", "text\n\udc81", "not text in UTF-8"),
        ("a.xls", MARKER, "unknown file type"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(UserError, match=cause) as caught:
        read(tmp_path / name)
    assert "Zebulon" not in str(caught.value)


def test_only_windows_1252_is_announced_as_any_bytes_can_pass_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "log", log := mock.Mock())
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1252"):
        assert read(write_csv(tmp_path / f"{encoding}.csv", SHEET, encoding)) == CLEAN
    assert [call.args[1] for call in log.warning.call_args_list] == [str(tmp_path / "cp1252.csv")]


def test_a_space_after_each_separator_is_no_part_of_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "Hi, you"\n2, Bye\n')
    assert [one.text for one in read_messages(tmp_path / "a.csv", None)] == ["Hi, you", "Bye"]


def test_parquet_from_a_database(tmp_path):
    table = pyarrow.Table.from_pylist([row | {"id": Decimal(row["id"] + ".00")} for row in ROWS])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == CLEAN
    pyarrow.parquet.write_table(table.append_column("text", table["id"]), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="two columns are named `text`"):
        read(tmp_path / "a.parquet")


def test_parquet_with_any_byte_damaged_ends_no_worse_than_in_a_refusal(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [MARKER]}), path := tmp_path / "a.parquet", store_schema=False)
    whole, refusals = path.read_bytes(), []
    for place, value in product(range(len(whole)), (0, 4)):
        path.write_bytes(whole[:place] + bytes([value]) + whole[place + 1 :])
        try:
            read_messages(path, None)
        except UserError as error:
            refusals.append(str(error))
    assert refusals
    assert not any("Zebulon" in refusal for refusal in refusals)


def test_a_large_file_is_streamed_to_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STREAM_BYTES", 0)
    lines = [json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS]
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(line.encode("utf-8-sig") for line in lines))
    assert read(path) == CLEAN
    assert [row.number for row in tables.read_rows(path)] == [1, 3]
    path.write_bytes("".join(reversed(lines)).encode("cp1252"))
    with pytest.raises(UserError, match=r"row 3: .*must be UTF-8"):
        read(path)


def test_a_workbook_that_understates_its_size_is_read_whole(tmp_path):
    workbook(SHEET).save(tmp_path / "a.xlsx")
    assert read(edit_sheet(tmp_path / "a.xlsx", b'ref="A1:F4"', b'ref="A1:D2"')) == CLEAN


def test_two_sheets_of_data_are_ambiguous(tmp_path):
    book = workbook(SHEET)
    book.copy_worksheet(book.active)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="2 sheets"):
        read(tmp_path / "a.xlsx")


def test_the_sample_covers_the_codebook_with_verbatim_spans():
    messages = read_messages("sample", BOOK)
    assert {one[:2] for message in messages for one in message.triples} == {
        (code, sub_code) for code in BOOK.codes for sub_code in BOOK.sub_codes_of(code)
    }
    assert all(one.span in message.text for message in messages for one in message.triples)
