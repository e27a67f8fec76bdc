"""A codebook's `codes` from a sheet or from an annotation tool's project."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.tables import Columns, Row, fold, read_rows
from pvminer_fast.annotations.tools import project_codes
from pvminer_fast.annotations.tools.tasks import JOINER
from pvminer_fast.annotations.triples import NO_SUB_CODE
from pvminer_fast.errors import UserError

PATH_MARK = re.compile(r"\s+>\s+|\s*(?:\\|::)\s*|(?<=\w)>(?=[^\W\d])")  # ours, MAXQDA's and ATLAS.ti's
_SYNONYMS = {"definition": "description", "topatyn": "direction"}
_COLUMNS = ("code", "subcode", "description", "direction")
_Entry = tuple[str, str, str, str]  # those columns


def split_path(label: str) -> tuple[str, str]:
    """The Code, and all below it as the Sub-code."""
    code, *rest = PATH_MARK.split(label)
    return code, JOINER.join(rest)


def read_codes(path: Path) -> dict[str, Any] | None:
    """None if the file is of neither kind."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        return _gathered(_sheet_entries(path))
    if (listed := project_codes(path)) is None:
        if path.is_dir() or path.suffix.lower() == ".qdpx":
            raise UserError(f"{path} lists no codes. Write a codebook from its labels with `pvminer-fast init`.")
        return None
    entries = [(names[0], JOINER.join(names[1:]), description, "") for names, description in listed]
    parents = {code for code, sub_code, *_ in entries if sub_code}
    rows = read_rows(path) if path.is_dir() or path.suffix.lower() == ".qdpx" else ()
    used = {item["Code"] for row in rows if isinstance(row["annotations"], list) for item in row["annotations"]}
    return _gathered([*entries, *((code, NO_SUB_CODE, "", "") for code in sorted(parents & used))])


def _sheet_entries(path: Path) -> Iterator[_Entry]:
    """A blank Code is the one above."""
    code, seen = "", set[tuple[str, str]]()
    for row in read_rows(path, Columns(key="Code")):
        row = _with_known_columns(row)
        given, sub_code, description, direction = (row.text(name).strip() for name in _COLUMNS)
        code, sub_code = (given or code, sub_code) if sub_code else split_path(given)
        if not code or (fold(code), fold(sub_code)) in seen:
            raise row.error("it repeats an earlier row's label. Keep one." if code else "`Code` is blank. Fill it in.")
        seen.add((fold(code), fold(sub_code)))
        yield code, sub_code, description, direction


def _with_known_columns(row: Row) -> Row:
    cells = {_SYNONYMS.get(name, name): cell for name, cell in row.cells.items()}
    if len(cells) < len(row.cells):
        raise row.error("two columns give the description, or the direction. Keep one.")
    for header, name in zip(row.headers, cells, strict=True):
        if name not in _COLUMNS:
            known = "Code, Sub-code, Description and Direction"
            raise UserError(f"{row.path}: a codebook has the columns {known}. Remove `{str(header)[:40]}`.")
    return Row(row.path, row.number, cells)


def _gathered(entries: Iterable[_Entry]) -> dict[str, Any]:
    codes: dict[str, Any] = {}
    for code, sub_code, description, direction in entries:
        own = codes.setdefault(code, {"sub_codes": {}})
        if sub_code:
            own["sub_codes"][sub_code] = description
        else:
            own["description"] = description
        if direction and fold(own.setdefault("direction", direction)) != fold(direction):
            raise UserError(f"The codebook gives {code} two directions. A Code has one, or none if it has both.")
    return codes
