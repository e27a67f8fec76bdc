"""Label Studio's JSON and JSON-MIN. It counts code points; versions up to 2021 counted UTF-16 units."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pvminer_fast.annotations.formats.rows import Records, Unlabelled, fold, warn_once
from pvminer_fast.annotations.tools.offsets import fits
from pvminer_fast.annotations.tools.tasks import (
    JOINER,
    Counting,
    Export,
    Highlight,
    Task,
    checked,
    fragment,
    name_of,
    required_name,
)
from pvminer_fast.errors import UserError

_COUNTINGS = [Counting(unit, line_end) for line_end in (None, 1) for unit in ("code points", "UTF-16 units")]
_MIN_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_LABEL_KEYS = ("labels", "choices", "taxonomy")
_LINK = re.compile(r"(?:[a-z][\w-]*://|/data/).*")
_NAME_THE_TEXT = "Name the message's field with `data.columns.text`."


class _Work(NamedTuple):
    """A task whose fields still include its text, and its marks by the name of the tag that showed them."""

    task: Task
    marks: dict[str | None, list[Highlight]]


def wrote(record: dict[str, Any]) -> bool:
    if isinstance(record.get("data"), dict):
        return not {fold(str(name)) for name in record} & {"text", "query", "output"} or _is_min(record)
    return _is_min(record)


def read(path: Path, records: Records, text_key: str | None) -> Export:
    export = Export(path, "Label Studio", _COUNTINGS)
    works: list[_Work] = []
    minimal = False
    for number, record in records:
        if record:
            with export.reading(number):
                minimal = _is_min(record)
                works += _works(export, number, _from_min(export, record) if minimal else record)
    if minimal and any(work.task.if_empty is not Unlabelled.SKIPPED for work in works):
        if not any(work.marks for work in works):
            raise UserError(f"{path} has no spans, and JSON-MIN does not tell a choice from data. Export it as JSON.")
        warn_once(f"{path} is JSON-MIN, which loses the choices made for a span. If there are any, export it as JSON.")
    shown = _fields_shown(works)
    key = _text_field(path, works, set(shown.values()), text_key)
    if all(_LINK.fullmatch(str(work.task.fields.get(key))) for work in works):
        raise UserError(
            f"{path}: Label Studio's tasks hold links to files, which are not followed. Put the texts in them."
        )
    for task, marks in works:
        if not isinstance(task.fields.get(key), str):
            raise export.error(task.number, f"the task lacks the text field of the others. {_NAME_THE_TEXT}")
        task.text, task.fields = task.fields[key], {name: value for name, value in task.fields.items() if name != key}
        for tag, some in marks.items():
            if shown.get(tag, key) == key:
                task.marks += some
            else:
                export.left_out["spans in another field"] += len(some)
        export.tasks.append(task)
    return export


def _is_min(record: dict[str, Any]) -> bool:
    """Its CSV has the same columns, but every cell is text."""
    return record.keys() >= {"annotation_id", "annotator", "lead_time"} and not isinstance(record.get("id"), str)


def _from_min(export: Export, record: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN puts each control's values beside the data, without the ids that tie a region's values together."""
    data, results = {}, []
    for name, cell in record.items():
        seen: Counter[Any] = Counter()
        for value in cell if isinstance(cell, list) else [cell]:
            if isinstance(value, dict) and any(key in value for key in (*_LABEL_KEYS, "start", "original_width")):
                seen[place := (value.get("start"), value.get("end"))] += 1
                results.append({"id": (place, seen[place]), "value": value})
            elif isinstance(cell, list):
                export.left_out["values in lists, which may be choices"] += 1
        if name not in _MIN_KEYS:
            data[name] = cell
    done = [{"completed_by": record["annotator"], "result": results}] if name_of(record["annotation_id"]) else []
    return {"id": record.get("id"), "data": data, "annotations": done}


def _works(export: Export, number: int, record: dict[str, Any]) -> Iterator[_Work]:
    data = checked(record["data"], dict)
    annotations = checked(record.get("annotations") or record.get("completions") or [], list)
    id_ = name_of(record.get("id")) or (f"row {number}" if len(annotations) > 1 else None)
    for annotation in annotations or [{"skipped": True}]:
        user = annotation.get("completed_by")
        annotator = name_of(user.get("email") or user.get("id") if isinstance(user, dict) else user)
        work = _Work(Task(number, "", id_, data, annotator), defaultdict(list))
        if annotation.get("was_cancelled") or annotation.get("skipped") or annotation.get("last_action") == "rejected":
            work.task.if_empty = Unlabelled.SKIPPED
        else:
            _add_results(export, work, checked(annotation["result"], list))
        yield work


def _add_results(export: Export, work: _Work, results: list[Any]) -> None:
    regions = defaultdict(list)
    for at, result in enumerate(results):
        value = result.get("value") or {}
        if result.get("type") == "relation":
            export.left_out["relations"] += 1
        elif any(value.get(key) is not None for key in ("startOffset", "x", "points", "rle", "channel")):
            export.left_out["regions that are not in plain text"] += 1
            work.task.if_empty = Unlabelled.UNCODED
        elif not any(value.get(key) for key in _LABEL_KEYS):
            export.left_out["comments, ratings and other values without a label"] += 1
            work.task.if_empty = Unlabelled.UNCODED
        elif value.get("start") is None:
            work.task.classes += _labels(value) + _choices(value)
        else:
            regions[result.get("id") or at, result.get("to_name"), value["start"], value["end"]].append(value)
    for (_, tag, start, end), values in regions.items():
        labels = [label for value in values for label in _labels(value)]
        choices = [choice for value in values for choice in _choices(value)]
        names = [f"{label}{JOINER}{choice}" for label in labels for choice in choices] or labels or choices
        quote = checked(values[0].get("text") or "", str) or None
        work.marks[tag] += [Highlight(name, (fragment(start, end),), quote) for name in names]


def _labels(value: dict[str, Any]) -> list[str]:
    return [required_name(label) for label in checked(value.get("labels") or [], list)]


def _choices(value: dict[str, Any]) -> list[str]:
    """Nested choices and a taxonomy's items are paths."""
    paths = [*checked(value.get("choices") or [], list), *checked(value.get("taxonomy") or [], list)]
    return [JOINER.join(map(required_name, path)) if isinstance(path, list) else required_name(path) for path in paths]


def _fields_shown(works: list[_Work]) -> dict[str | None, str]:
    """The field that each tag showed, where the quotes tell. The export does not hold the labelling setup."""
    votes: dict[str | None, Counter[str]] = defaultdict(Counter)
    for task, marks in works:
        for name, cell in task.fields.items():
            for tag, some in marks.items() if isinstance(cell, str) else ():
                votes[tag][name] += some[0].quote is not None and fits(cell, some[0], _COUNTINGS)
    leaders = {tag: [*counts.most_common(2), ("", 0), ("", 0)] for tag, counts in votes.items()}
    return {tag: top[0][0] for tag, top in leaders.items() if top[0][1] > top[1][1]}


def _text_field(path: Path, works: list[_Work], labelled: set[str], text_key: str | None) -> str:
    names = {name for work in works for name, cell in work.task.fields.items() if isinstance(cell, str)}
    if text_key and (named := [name for name in names if fold(name) == fold(text_key)]):
        if labelled and named[0] not in labelled:
            raise UserError(f"{path}: the spans are not in the field that `data.columns.text` names. Mend that key.")
        return named[0]
    found = labelled or {name for name in names if fold(name) == "text"} or names
    if not found:
        raise UserError(f"{path}: Label Studio's tasks hold no plain text. Only projects with a Text tag are read.")
    if len(found) > 1:
        raise UserError(f"{path}: {len(found)} fields of Label Studio's tasks could be the message. {_NAME_THE_TEXT}")
    return found.pop()
