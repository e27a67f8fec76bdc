import csv
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pytest

SHARED = Path(__file__).parents[3] / "shared"
MARKER = "Zebulon Quixote"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside the checkout")


def triple(code, sub_code, span):
    return {"Code": code, "Sub-code": sub_code, "Span": span}


def answer(*triples):
    return json.dumps({"results": [triple(*one) for one in triples]}, ensure_ascii=False)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, lines, encoding="utf-8", delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(lines)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def workbook(lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    return book


def edit_sheet(path, old, new):
    """Change the XML of a saved workbook's first sheet."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    assert old in parts[sheet]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (parts | {sheet: parts[sheet].replace(old, new)}).items():
            archive.writestr(name, content)
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
