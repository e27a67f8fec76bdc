"""Prodigy's JSON Lines. Spans take their offsets from spaCy's tokens, which count code points."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.rows import Records, Unlabelled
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

_COUNTINGS = [Counting(), Counting("UTF-16 units")]  # single characters are selected in the browser
_ANSWERS = ("accept", "reject", "ignore")
_ITS_OWN = {"text", "answer", "label", "score", "priority", "pattern", "flagged", "html", "view_id"}


def wrote(record: dict[str, Any]) -> bool:
    answered = record.get("answer") in _ANSWERS if isinstance(record.get("answer"), str) else False
    return "text" in record and (
        record.keys() >= {"_input_hash", "_task_hash"} or (answered and bool(record.keys() & {"spans", "accept"}))
    )


def read(path: Path, records: Records) -> Export:
    export = Export(path, "Prodigy", _COUNTINGS)
    ids: dict[str, dict[Any, str]] = defaultdict(dict)  # of the messages under each hash
    questions: dict[tuple[str | None, str | None], Task] = {}  # a yes-or-no recipe asks once for each label
    for number, record in records:
        if not record:
            continue
        with export.reading(number):
            task = _task(export, number, record)
            task.id = _id(task, name_of(record.get("_input_hash")), ids)
            first = task
            if record.get("label") is not None and not task.marks:
                first = questions.setdefault((task.id, task.annotator), task)
        if first is task:
            export.tasks.append(task)
        else:
            first.classes += task.classes
    return export


def _id(task: Task, input_hash: str | None, ids: dict[str, dict[Any, str]]) -> str:
    """The hash is of the text alone and has 32 bits, so different messages can share it."""
    alike = ids[input_hash or ""]
    fresh = f"row {task.number}" if input_hash is None else f"{input_hash}-{len(alike) + 1}" if alike else input_hash
    return alike.setdefault((task.text, frozenset(task.fields.items())), fresh)


def _task(export: Export, number: int, record: dict[str, Any]) -> Task:
    meta = record.get("meta")
    fields = {
        name: value
        for name, value in (record | (meta if isinstance(meta, dict) else {})).items()
        if name not in _ITS_OWN and not name.startswith("_") and not isinstance(value, list | dict)
    }
    annotator = name_of(record.get("_annotator_id") or record.get("_session_id"))
    task = Task(number, checked(record["text"], str), None, fields, annotator, if_empty=Unlabelled.SKIPPED)
    if record.get("answer") != "accept":
        return task
    view = record.get("_view_id")
    spans = [] if view in ("choice", "classification") else record.get("spans") or []  # there they are only shown
    if spans and (view in ("ner", "spans") or record.get("_is_binary")):
        export.left_out["yes-or-no answers about a suggested span"] += 1
        return task
    task.if_empty = None
    task.marks = [_mark(span, record) for span in spans if span.get("answer") in (None, "accept")]
    options = {option["id"]: option.get("text") for option in record.get("options") or ()}
    for choice in checked(record.get("accept") or [], list):
        task.classes.append(required_name(choice if isinstance(choice, str) else options.get(choice) or choice))
    if record.get("label") is not None:
        task.classes.append(required_name(record["label"]))
    export.left_out["relations"] += len(record.get("relations") or ())
    return task


def _mark(span: dict[str, Any], record: dict[str, Any]) -> Highlight:
    quote, hint = span.get("text"), None
    if record.get("tokens") and span.get("token_start") is not None and span.get("token_end") is not None:
        first, last = fragment(span["token_start"], span["token_end"])
        hint = " ".join(token["text"] for token in record["tokens"][first : last + 1]) or None
    return Highlight(
        required_name(span["label"]), (fragment(span["start"], span["end"]),), checked(quote or "", str) or None, hint
    )
