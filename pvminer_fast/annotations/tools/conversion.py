"""An export's tasks as rows of annotated text."""

from typing import Any

from pvminer_fast.annotations.formats.rows import Records, fold, warn_once
from pvminer_fast.annotations.tools.offsets import located, trimmed
from pvminer_fast.annotations.tools.tasks import Export, Task

# A user's field of one of these names would be taken for a part of our layouts.
_RESERVED = frozenset(
    {"id", "text", "annotator", "annotations", "code", "subcode", "span", "query", "answer", "context"}
    | {"prompt", "chosen", "rejected", "output", "formatversion"}
)


def converted(export: Export) -> Records:
    has_spans = any(task.marks for task in export.tasks)
    rows, discontinuous = [], 0
    for task, found in zip(export.tasks, located(export), strict=True):
        spans = []
        for mark, ranges in zip(task.marks, found, strict=True):
            ranges = trimmed(task.text, ranges)
            discontinuous += len(ranges) > 1
            export.left_out["spans of white space"] += not ranges
            spans += [(*one, mark.label) for one in ranges]
        if has_spans:
            export.left_out["labels of a whole message"] += len(task.classes)
        else:
            spans = [(*one, label) for label in task.classes for one in trimmed(task.text, ((0, len(task.text)),))]
        rows.append((task.number, _row(task, spans, export.from_text_files)))
    if discontinuous:
        warn_once(f"{export.path}: {discontinuous} discontinuous span(s) give a triple for each fragment.")
    if left_out := +export.left_out:
        counts = ", ".join(f"{what} ({count:,})" for what, count in left_out.items())
        warn_once(f"{export.path}: these cannot become triples, and are left out: {counts}.")
    return iter(rows)


def _row(task: Task, spans: list[tuple[int, int, str]], from_text_file: bool) -> dict[str, Any]:
    def plain(text: str) -> str:
        return text.replace("\r\n", "\n") if from_text_file else text

    has_crlf = from_text_file and "\r\n" in task.text
    triples = [
        {
            "Code": label,
            "Span": plain(task.text[start:end]),
            "start": start - task.text.count("\r\n", 0, start) if has_crlf else start,
        }
        for start, end, label in sorted(dict.fromkeys(spans), key=lambda span: span[:2])
    ]
    fields = {
        f"data_{name}" if fold(str(name)) in _RESERVED else name: value
        for name, value in task.fields.items()
        if not isinstance(value, list | dict)
    }
    return {
        **({} if task.id is None else {"id": task.id}),
        "text": plain(task.text),
        **fields,
        **({} if task.annotator is None else {"annotator": task.annotator}),
        "annotations": triples or task.if_empty or [],
    }
