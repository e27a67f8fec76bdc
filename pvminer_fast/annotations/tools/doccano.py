"""doccano's JSON Lines. Its browser code counts UTF-16 units, or grapheme clusters if the project says so."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.rows import Records, Unlabelled, warn_once
from pvminer_fast.annotations.tools.tasks import (
    Counting,
    Export,
    Highlight,
    Task,
    checked,
    fragment,
    name_of,
    required_name,
)

# Labels that were uploaded with the texts keep the offsets of the program that made them.
_COUNTINGS = [Counting("UTF-16 units"), Counting("grapheme clusters"), Counting(), Counting("UTF-16 units", 1)]
_LABEL_LISTS = ("label", "labels", "entities", "cats", "annotations")
_ITS_OWN = {"id", "meta", "annotation_approver"}


def wrote(record: dict[str, Any]) -> bool:
    lists = _lists(record)
    if not lists or not isinstance(record.get(_text_key(record)), str):
        return False
    return (
        isinstance(record.get("Comments"), list)
        or wrote_before_1_3(record)
        or (record.keys() >= {"id", "data", "label"} and "text" not in record)
        or any(_is_span(labels[0]) for labels in lists if labels)
    )


def wrote_before_1_3(record: dict[str, Any]) -> bool:
    """Those versions have a list called `annotations`, as we do."""
    labels = record.get("annotations")
    if isinstance(labels, list) and labels:
        return isinstance(labels[0], dict) and labels[0].keys() >= {"label", "user"}
    return "annotation_approver" in record


def is_unlabelled(record: dict[str, Any]) -> bool:
    lists = _lists(record)
    return bool(lists) and not any(lists)


def read(path: Path, records: Records) -> Export:
    export = Export(path, "doccano", _COUNTINGS)
    for number, record in records:
        if record:
            with export.reading(number):
                export.tasks += _tasks(export, number, record)
    return export


def _tasks(export: Export, number: int, record: dict[str, Any]) -> Iterator[Task]:
    text_key = _text_key(record)
    text, meta = checked(record[text_key], str), record.get("meta")
    fields = {name: value for name, value in record.items() if name != text_key and name not in _ITS_OWN}
    fields |= meta if isinstance(meta, dict) else {}
    export.left_out["relations"] += len(record.get("relations") or ())
    export.left_out["comments"] += len(record.get("Comments") or ())
    by_user = defaultdict(list)
    for labels in _lists(record):
        for label in labels:
            by_user[name_of(label.get("user")) if isinstance(label, dict) else None].append(label)
    for user, labels in (by_user or {None: []}).items():
        task = Task(number, text, name_of(record.get("id")), fields, user)
        task.if_empty = None if record.get("annotation_approver") else Unlabelled.UNCODED
        for label in labels:
            _add(export, task, label)
        yield task


def _add(export: Export, task: Task, label: Any) -> None:
    if isinstance(label, list | tuple):
        start, end, name = label
    elif isinstance(label, dict):
        start, end, name = label.get("start_offset"), label.get("end_offset"), label["label"]
    else:
        start, end, name = None, None, label
    if isinstance(name, int):
        warn_once(f"{export.path} has doccano's numbers for its labels. For their names, export it with text labels.")
    if start is None and end is None:
        task.classes.append(required_name(name))
    else:
        task.marks.append(Highlight(required_name(name), (fragment(start, end),)))


def _text_key(record: dict[str, Any]) -> str:
    return "text" if "text" in record else "data"


def _lists(record: dict[str, Any]) -> list[list[Any]]:
    return [labels for key in _LABEL_LISTS if isinstance(labels := record.get(key), list)]


def _is_span(label: Any) -> bool:
    if isinstance(label, dict):
        return label.keys() >= {"label", "start_offset", "end_offset"}
    return isinstance(label, list | tuple) and list(map(type, label)) == [int, int, str]
