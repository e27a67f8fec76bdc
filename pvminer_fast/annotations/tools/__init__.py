"""Rows and codes from the exports of annotation tools.

A tool's reader gives tasks, `offsets` finds their spans in the text, and `conversion` writes them as our rows.
"""

import os
from itertools import chain
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.rows import Records, fold
from pvminer_fast.annotations.tools import brat, doccano, label_studio, prodigy
from pvminer_fast.annotations.tools.conversion import converted
from pvminer_fast.annotations.tools.tasks import Codes

__all__ = ["from_exports", "project_codes", "project_records"]

MAX_UNDECIDED_ROWS = 100_000  # that are held back while they could be either doccano's or plain texts
_OUR_LAYOUTS = ({"code", "span"}, {"query", "answer"}, {"prompt", "chosen"}, {"text", "annotations"})


def project_records(path: Path) -> Records | None:
    """The rows of a `.qdpx` file or of a folder of brat's files. None for anything else."""
    if os.path.isdir(path):  # noqa: PTH112  (which, unlike pathlib's, takes a name that is too long)
        return converted(brat.read(path)) if brat.holds_annotations(path) else None
    if path.suffix.lower() == ".qdpx":
        from pvminer_fast.annotations.tools import qdpx

        return converted(qdpx.read(path))
    return None


def from_exports(path: Path, records: Records, text_key: str | None) -> Records:
    """Label Studio's, doccano's and Prodigy's records as our rows, and any others as they are."""
    head, first = [], None
    records = iter(records)
    for number, first in records:
        head.append((number, first))
        if not _could_be_either(first) or len(head) == MAX_UNDECIDED_ROWS:
            break
    records = chain(head, records)
    if not isinstance(first, dict) or _is_ours(first):
        yield from records
    elif label_studio.wrote(first):
        yield from converted(label_studio.read(path, records, text_key))
    elif prodigy.wrote(first):
        yield from converted(prodigy.read(path, records))
    elif doccano.wrote(first):
        yield from converted(doccano.read(path, records))
    else:
        yield from records


def project_codes(path: Path) -> Codes | None:
    """Each code's path of names and its description, parents first. None where the path has no codes of a tool."""
    if path.suffix.lower() in (".qdpx", ".qdc"):
        from pvminer_fast.annotations.tools import refi

        return refi.read_codes(path) or None
    conf = path if path.name == "annotation.conf" else path / "annotation.conf"
    if os.path.isfile(conf):  # noqa: PTH113
        from pvminer_fast.annotations.tools import brat_conf

        return brat_conf.read_codes(conf) or None
    return None


def _could_be_either(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    return not record or (doccano.is_unlabelled(record) and not doccano.wrote(record) and not _is_ours(record))


def _is_ours(record: dict[str, Any]) -> bool:
    names = {fold(str(name)) for name in record}
    return any(layout <= names for layout in _OUR_LAYOUTS) and not doccano.wrote_before_1_3(record)
