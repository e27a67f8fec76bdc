"""Telling a header from the titles above it and from the messages under it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.rows import fold
from pvminer_fast.errors import UserError

KEY_COLUMNS = {"text", "query", "prompt", "chosen", "output"}  # each layout has one of these
_LABELS = {"annotations", "answer", "span"}
_OURS = {*KEY_COLUMNS, *_LABELS, "id", "topatyn", "code", "subcode", "context", "rejected", "instruction", "question"}
_MEANT_AS_TEXT = {"message", "messagetext", "messagebody", "body", "content", "utterance"}


def _names(cells: Iterable[Any]) -> set[str]:
    return {fold(cell) for cell in cells if isinstance(cell, str) and len(cell) < 50}


def filled(cells: Iterable[Any]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def is_header(cells: Iterable[Any]) -> bool:
    return bool(_names(cells) & KEY_COLUMNS)


def names_several(cells: Iterable[Any]) -> bool:
    """Whether the cells name two of our columns. A message may well hold one such word."""
    return len(_names(cells) & _OURS) > 1


def is_misnamed_header(cells: Sequence[Any]) -> bool:
    """Whether the cells head messages, and call them something other than `text`."""
    names = _names(cells)
    return not is_header(cells) and bool(names & _MEANT_AS_TEXT or ("id" in names and names & _LABELS))


def continues_table(above: Sequence[Any], cells: Sequence[Any]) -> bool:
    """Whether the line above is too wide to be a title, so that this one is a row under it."""
    return filled(above) >= filled(cells) > 1


def column_names(path: Path, header: Iterable[Any]) -> list[str]:
    names, first = [fold(str(cell or "")) for cell in header], dict[str, int]()
    for at, name in enumerate(names, 1):
        if name and first.setdefault(name, at) < at:
            which = (
                f"two columns are named `{name}`" if name in _OURS else f"columns {first[name]} and {at} have one name"
            )
            raise UserError(f"{path}: {which}. Rename or remove one.")
    return names
