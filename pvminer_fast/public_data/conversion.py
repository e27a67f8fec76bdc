"""The files that a public data set becomes: its splits, two subsets of them, and a codebook."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.tables import json_line
from pvminer_fast.annotations.triples import NO_SUB_CODE
from pvminer_fast.files.digests import digest
from pvminer_fast.files.guards import write_new
from pvminer_fast.public_data import persuasion, phee

Splits = dict[str, list[Message]]  # train, validation and test
MEDIUM = (1100, 300, 500)  # messages in the subset that has as many to train on as the paper's corpus


class DataSet(NamedTuple):
    read: Callable[[Path], Splits]
    small: tuple[int, int, int]  # messages in each split's subset
    commit: str  # of the authors' repository
    checksum: str  # of the copy that the study used


DATA_SETS = {
    "phee": DataSet(
        phee.read, (320, 60, 100), "41489b08675d0b63a1eb7cd4f2d1946952833eb1", "21668b3cd5c511bd40c39059da846b5a"
    ),
    "persuasion": DataSet(
        persuasion.read, (800, 120, 200), "3fbc0df7bd2a081413cad6e6092e7c712efc26c4", "a35155271861c35ecb738038ca6e0ef4"
    ),
}


def checksum(splits: Splits) -> str:
    return digest({split: [(one.id, one.text, one.triples) for one in messages] for split, messages in splits.items()})


def write_data_set(splits: Splits, small: Sequence[int], output: Path) -> None:
    """Nothing is written if a file is already there with other contents."""
    files = {output / "codebook.yaml": _codebook(splits)}
    files |= {output / f"{split}.jsonl": _lines(messages) for split, messages in splits.items()}
    for folder, sizes in (("small", small), ("medium", MEDIUM)):
        for (split, messages), size in zip(splits.items(), sizes, strict=True):
            count = min(size, len(messages))
            evenly = (messages[at * len(messages) // count] for at in range(count))
            files[output / folder / f"{split}.jsonl"] = _lines(evenly)
    write_new(files, "Remove it, or give another folder.")


def _lines(messages: Iterable[Message]) -> bytes:
    return b"".join(json_line(message.as_row()) for message in messages)


def _codebook(splits: Splits) -> bytes:
    """The labels that occur, sorted, without descriptions."""
    codes: dict[str, dict[str, str]] = {}
    for triple in (triple for messages in splits.values() for message in messages for triple in message.triples):
        codes.setdefault(triple.code, {})
        if triple.sub_code != NO_SUB_CODE:
            codes[triple.code][triple.sub_code] = ""
    return yaml.safe_dump({"codes": {code: {"sub_codes": names} for code, names in codes.items()}}, encoding="utf-8")
