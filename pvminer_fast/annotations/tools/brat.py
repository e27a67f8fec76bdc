"""A folder of brat's standoff files. Each span quotes its text, which settles how its offsets count."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.annotations.tools.tasks import JOINER, Counting, Export, Highlight, Task
from pvminer_fast.files.text_files import decode

MAX_FILE_BYTES = 16 << 20
# brat's server counts code points and its browser code UTF-16 units, and Git or an editor may change the line ends.
_COUNTINGS = [
    Counting(unit, line_end, first=first)
    for first in (0, 1)
    for line_end in (None, 1, 2)
    for unit in ("code points", "UTF-16 units")
]
_RANGE = r"\d{1,9} +\d{1,9}"
_SPAN = re.compile(rf"(T\S*)\s+(\S+) +({_RANGE}(?: *; *{_RANGE})*)(?:\s(.*))?", re.DOTALL)
_ATTRIBUTE = re.compile(r"[AM]\S*\s+(\S+) +(\S+)(?: +(\S.*))?")
_OTHER = re.compile(r"([ERN]\d\S*|[#*]\S*)\s")
_KINDS = {"E": "events", "R": "relations", "*": "relations", "N": "normalisations", "#": "notes"}


def holds_annotations(folder: Path) -> bool:
    return any(file.suffix.lower() == ".ann" for file in _files(folder))


def read(folder: Path) -> Export:
    """A row is a document, in the order of their paths. Messages count them, as a name could be a patient's."""
    export = Export(folder, "brat", _COUNTINGS, from_text_files=True)
    documents: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in _files(folder):
        documents[file.relative_to(folder).with_suffix("").as_posix()][file.suffix.lower()] = file
    for number, (name, files) in enumerate(sorted(documents.items()), 1):
        if ".txt" not in files:
            raise export.error(number, "an .ann file has no .txt file of the same name. Put its text beside it.")
        fields = {"document": name, "folder": name.rpartition("/")[0]}
        task = Task(number, _text(export, number, files[".txt"]), fields=fields, if_empty=Unlabelled.SKIPPED)
        if ".ann" in files:
            task.marks, task.if_empty = _marks(export, number, _text(export, number, files[".ann"])), Unlabelled.UNCODED
        export.tasks.append(task)
    return export


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for name in names:
            if name.lower().endswith((".ann", ".txt")) and not name.startswith("."):
                yield Path(parent, name)


def _text(export: Export, number: int, file: Path) -> str:
    what = f"the {file.suffix.lower()} file"
    try:
        if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
            raise export.error(number, f"{what} is not a plain file of at most {MAX_FILE_BYTES >> 20} MiB. Replace it.")
        return decode(file.read_bytes(), f"{export.path}, row {number}: {what}")
    except OSError as error:
        raise export.error(number, f"{what} cannot be read: {error.strerror}.") from None


def _marks(export: Export, number: int, standoff: str) -> list[Highlight]:
    marks: dict[str, Highlight] = {}
    values: dict[str, list[str]] = defaultdict(list)  # of the attributes of each id
    for at, line in enumerate(re.split(r"\r*\n" if "\n" in standoff else r"\r", standoff), 1):
        line, place = line.lstrip("\ufeff").strip(), f"line {at} of the .ann file"
        if span := _SPAN.fullmatch(line):
            offsets = [int(offset) for offset in re.findall(r"\d+", span[3])]
            fragments = tuple(zip(offsets[::2], offsets[1::2], strict=True))
            mark = Highlight(span[2], fragments, span[4], place=f"the span on {place}")
            if marks.setdefault(span[1], mark)[:2] != mark[:2]:
                raise export.error(number, f"{place} repeats the id of another span. Give each its own.")
        elif attribute := _ATTRIBUTE.fullmatch(line):
            values[attribute[2]].append(attribute[3] or attribute[1])
        elif _OTHER.match(line):
            export.left_out[_KINDS[line[0]]] += 1
        elif line:
            raise export.error(number, f"{place} is not in brat's standoff format. Mend or remove it.")
    export.left_out["attributes of anything but a span"] += sum(len(values[id_]) for id_ in values.keys() - marks)
    return [
        mark._replace(label=label)
        for id_, mark in marks.items()
        for label in [f"{mark.label}{JOINER}{value}" for value in values.get(id_, ())] or [mark.label]
    ]
