"""A file that is read a line at a time gives what a small one does."""

import csv
import io
import json

import pytest

from pvminer_fast.annotations.formats import limits, long_text
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER

TEXTS = [*(f"plain {at}" for at in range(60)), 'two\nlines, "quoted"', "caf\xe9 \u2019\u20ac", "last"]
WIDE = ["\U0001f60a" * 9, "\u0a05\u2028\u4e2d"]


def table(rows, mark=",", title=""):
    csv.writer(text := io.StringIO(), delimiter=mark, lineterminator="\n").writerows(
        [["id", "text"], *(row.values() for row in rows)]
    )
    return title + text.getvalue()


def lines(values, **style):
    return "".join(json.dumps(value, ensure_ascii=False, **style) + "\n" for value in values)


LAYOUTS = {
    "commas.csv": table,
    "titled.csv": lambda rows: table(rows, ";", "Export of May\n\n"),
    "tabs.tsv": lambda rows: table(rows, "\t"),
    "lines.jsonl": lines,
    "list.jsonl": lambda rows: lines([rows]),
    "indented.jsonl": lambda rows: lines(rows, indent=1),
    "mixed.jsonl": lambda rows: lines(rows[:9]) + "\n" + lines([rows[9:20]]) + lines(rows[20:], indent=1),
}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_encoding_and_layout(tmp_path, monkeypatch, name, encoding, ending):
    texts = TEXTS if encoding == "cp1252" else [*WIDE, *TEXTS] if "16" in encoding else [*TEXTS, *WIDE]
    content = LAYOUTS[name]([{"id": f"m{at}", "text": text} for at, text in enumerate(texts)])
    (path := tmp_path / name).write_bytes(
        ("\ufeff" * ("16" in encoding) + content.replace("\n", ending)).encode(encoding)
    )
    small = read_messages(path, None)
    assert [message.text for message in small] == texts
    monkeypatch.setattr(limits, "SMALL_BYTES", 0)
    for size in (2, 26, 28, 64):  # so that the sample is cut within characters
        monkeypatch.setattr(long_text, "_SAMPLE_BYTES", size)
        assert read_messages(path, None) == small


def test_an_accent_after_the_first_mebibyte_decides_the_encoding(tmp_path):
    content = "text\n" + ("a" * 5000 + "\n") * 250 + "caf\xe9\n"
    for encoding in ("utf-8", "cp1252"):
        (path := tmp_path / f"{encoding}.csv").write_bytes(content.encode(encoding))
        assert path.stat().st_size > limits.SMALL_BYTES
        assert read_messages(path, None)[-1].text == "caf\xe9"


def test_a_long_file_of_two_encodings_is_refused_without_its_text(tmp_path):
    start = "text\ncaf\xe9\n" + ("a" * 5000 + "\n") * 250
    (path := tmp_path / "a.csv").write_bytes(start.encode() + f"{MARKER} caf\xe9\n".encode("cp1252"))
    with pytest.raises(UserError, match="does not keep to the encoding") as caught:
        read_messages(path, None)
    assert MARKER not in str(caught.value)
