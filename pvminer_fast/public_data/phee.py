"""PHEE (Sun et al., EMNLP 2022): the events of a sentence, flattened into one list of triples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.tables import Row, read_rows
from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple

_FILES = {"train": "train.json", "validation": "dev.json", "test": "test.json"}
_WHOLE = "Whole"  # the Sub-code of a main argument that has sub-arguments
_Mention = tuple[dict[str, Any], str, str]  # an object with `text` and `start`, then its Code and Sub-code


def read(clone: Path) -> dict[str, list[Message]]:
    return {split: list(map(_message, read_rows(clone / "data" / "json" / name))) for split, name in _FILES.items()}


def _message(row: Row) -> Message:
    text = row.text("context")
    try:
        events = [event for annotation in row["annotations"] for event in annotation["events"]]
        placed = [
            (start, Triple(code, sub_code, piece))
            for event in events
            for mention, code, sub_code in _mentions(event)
            for pieces, starts in zip(mention["text"], mention["start"], strict=True)
            for piece, start in zip(pieces, starts, strict=True)
        ]
        if not all(text.startswith(triple.span, start) for start, triple in placed):
            raise row.error("a mention is not at its offset in `context`. Use the authors' file as it is.")
    except (LookupError, TypeError, ValueError, AttributeError):
        raise row.error("not in the layout of PHEE's first release. Use the authors' file as it is.") from None
    triples = dict.fromkeys(triple for _, triple in sorted(placed, key=_reading_order))
    return Message(row.name("id"), text, tuple(triples))


def _mentions(event: dict[str, Any]) -> Iterator[_Mention]:
    yield event["Trigger"], "Event", event["event_type"]
    for code in event.keys() & {"Subject", "Treatment"}:
        argument = event[code]
        yield argument, code, _WHOLE
        yield from ((part, code, name) for name, part in argument.items() if isinstance(part, dict))
        for combination in argument.get("Combination", ()):
            yield combination["Trigger"], code, "Combination"
            yield combination["Drug"], code, "Drug"
    for code in event.keys() & {"Effect", "Negated", "Speculated"}:
        yield event[code], code, NO_SUB_CODE
    if "Severity" in event:
        yield event["Severity"], "Severity", event["Severity"]["value"]


def _reading_order(placed: tuple[int, Triple]) -> tuple[int, int, str, bool, str]:
    start, triple = placed
    return start, -len(triple.span), triple.code, triple.sub_code != _WHOLE, triple.sub_code
