"""Each limit of docs/data.md. Those that take a large file to reach are lowered."""

import pyarrow
import pyarrow.parquet
import pytest

from pvminer_fast.annotations import tables, workbooks
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError
from tests.annotations.support import edit_sheet, triple, workbook, write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")
TEXTS = ["a" * 5000] * 30


@pytest.fixture
def files(tmp_path):
    lines = [["text"], *zip(TEXTS)]
    write_csv(tmp_path / "a.csv", lines)
    workbook(lines).save(tmp_path / "a.xlsx")
    for name in ("a.json", "a.jsonl"):
        write_jsonl(tmp_path / name, [{"text": text} for text in TEXTS])
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "a.parquet")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "module", "limit", "value", "refusal"),
    [
        ("a.jsonl", limits, "MAX_FILE_BYTES", 100_000, "larger than"),
        ("a.csv", limits, "MAX_FILE_BYTES", 100_000, "larger than"),
        ("a.json", limits, "MAX_WHOLE_BYTES", 100_000, "larger than"),
        ("a.parquet", limits, "MAX_FILE_BYTES", 100_000, "row 30: unpacks to more than"),
        ("a.xlsx", workbooks, "MAX_UNPACKED_BYTES", 10_000, "unpacks to more than"),
        ("a.xlsx", workbooks, "MAX_CELLS", 20, "row 21: past the 20 rows"),
        ("a.jsonl", limits, "MAX_ROW_BYTES", 4000, "row 1: longer than"),
        ("a.parquet", limits, "MAX_ROW_BYTES", 100, "row 1: longer than"),
        ("a.jsonl", limits, "MAX_ROWS", 20, "row 21: a file may have 20 rows"),
        ("a.parquet", limits, "MAX_ROWS", 20, "row 21: a file may have 20 rows"),
    ],
)
def test_a_file_past_a_limit_is_refused(files, monkeypatch, name, module, limit, value, refusal):
    monkeypatch.setattr(limits, "STREAM_BYTES", 0)
    assert len(list(tables.read_rows(files / name))) == len(TEXTS)
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(UserError, match=refusal):
        list(tables.read_rows(files / name))


@pytest.mark.parametrize(
    "ending",
    [
        b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>',
        b'</sheetData><mergeCells><mergeCell ref="B40:XFD1048576"/></mergeCells>',
    ],
    ids=["a stray cell", "a merged cell"],
)
def test_billions_of_empty_cells_cost_nothing(files, ending):
    assert [row["text"] for row in tables.read_rows(edit_sheet(files / "a.xlsx", b"</sheetData>", ending))] == TEXTS


def test_too_many_triples_are_refused(tmp_path):
    lines = [["id", "text", *triple("", "", "")], *[[1, "a", "SocioEmotionalBehaviour", "", "a"]] * 1001]
    with pytest.raises(UserError, match="row 1002: a message has more than 1,000 triples"):
        read_messages(write_csv(tmp_path / "a.csv", lines), BOOK)


def aliases(first, then, levels):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {then.replace('*', f'*a{n}')}\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("[" * 100_000, "line 1: more than 50 levels"),
        (aliases("x", "[*]", 5000), "line 51: more than 50 levels"),
        (aliases("x", "[*, *, *, *, *, *, *, *, *, *]", 30), "line 7: more than 200,000 values"),
        (aliases("{k: v}", "{<<: [*, *, *, *, *, *, *, *, *, *]}", 20), "line 6: more than 200,000 values"),
        (aliases("x" * 5000, "[*, *, *, *, *, *, *, *, *, *]", 4), "line 4: more than 4,194,304 characters"),
        ("&a [*a]", "line 1: an alias stands inside its own anchor"),
        ("#" * 5_000_000, "larger than 4 MiB"),
    ],
    ids=range(7),
)
def test_yaml_past_a_limit_is_refused(text, refusal):
    with pytest.raises(UserError, match=refusal):
        parse_yaml(text, "a.yaml")
