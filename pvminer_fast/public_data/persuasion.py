"""Persuasion for Good (Wang et al., ACL 2019): a speaker's turn is a message, and each labelled sentence a Span."""

import hashlib
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple
from pvminer_fast.annotations.workbooks import visible_sheets
from pvminer_fast.errors import UserError

_ROLES = {"0": "Persuader", "1": "Persuadee"}
_LABEL_COLUMNS = {"Persuader": ("er_label_1", "er_label_2"), "Persuadee": ("ee_label_1", "ee_label_2")}
_COLUMNS = ("B2", "B4", "Turn", "Unit", *_LABEL_COLUMNS["Persuader"], *_LABEL_COLUMNS["Persuadee"])
_APPEALS = (
    "logical-appeal", "emotion-appeal", "credibility-appeal", "foot-in-the-door", "self-modeling", "personal-story",
    "donation-information",
)  # fmt: skip
_INQUIRIES = ("source-related-inquiry", "task-related-inquiry", "personal-related-inquiry")
_STRATEGIES = dict.fromkeys(_APPEALS, "PersuasiveAppeal") | dict.fromkeys(_INQUIRIES, "PersuasiveInquiry")
_RENAMED = {"non-personal-task-related-inquiry": "task-related-inquiry"}


def read(clone: Path) -> dict[str, list[Message]]:
    turns: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in _sentences(clone / "data" / "AnnotatedData" / "300_dialog.xlsx"):
        if row.name("B4") not in _ROLES:
            raise row.error("`B4` must be 0 or 1. Use the authors' file as it is.")
        turns[row.name("B2"), row.name("Turn"), _ROLES[row.name("B4")]].append(row)

    # The authors give no splits. Ours are 70%, 10% and 20% of the dialogues, in the order of their ids' hashes.
    dialogues = sorted({key[0] for key in turns}, key=lambda dialogue: hashlib.sha256(dialogue.encode()).digest())
    first, second = len(dialogues) * 7 // 10, len(dialogues) * 8 // 10
    members = {"train": dialogues[:first], "validation": dialogues[first:second], "test": dialogues[second:]}
    return {
        split: [_message(*key, rows) for key, rows in turns.items() if key[0] in own] for split, own in members.items()
    }


def _sentences(path: Path) -> Iterator[Row]:
    """Not `read_rows`, which looks for a header of ours."""
    try:
        with visible_sheets(path) as sheets:
            header, *lines = sheets[0].values
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    except (zipfile.BadZipFile, LookupError, OSError, ValueError):
        raise UserError(f"{path} cannot be opened as a workbook. Use the authors' file as it is.") from None
    if missing := [column for column in _COLUMNS if column not in header]:
        raise UserError(f"{path} has no `{missing[0]}` column. Use the authors' file as it is.")
    for number, cells in enumerate(lines, 2):
        row = Row(path, number, {}).inner(dict(zip(header, cells, strict=False)), "a row")
        if row.text("Unit").strip():
            yield row


def _message(dialogue: str, turn: str, role: str, rows: list[Row]) -> Message:
    sentences, triples = [], []
    for row in rows:
        sentences.append(row.text("Unit").strip())
        labels = (row.name(column).lower() for column in _LABEL_COLUMNS[role])
        triples += [_triple(role, label, sentences[-1]) for label in labels if label not in ("", "other")]
    return Message(f"{dialogue}_{turn}_{role.lower()}", f"{role}: {' '.join(sentences)}", tuple(dict.fromkeys(triples)))


def _triple(role: str, label: str, sentence: str) -> Triple:
    if label == "off-task":
        return Triple("OffTask", NO_SUB_CODE, sentence)
    label = _RENAMED.get(label, label)
    return Triple(_STRATEGIES.get(label, "PersuaderAct") if role == "Persuader" else "PersuadeeAct", label, sentence)
