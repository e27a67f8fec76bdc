"""`init`: a first config and codebook from a file of annotated messages."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from pvminer_fast.annotations.annotators import Unsettled
from pvminer_fast.annotations.code_lists import read_codes
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.annotations.tools import project_codes
from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple
from pvminer_fast.config import ReadingConfig
from pvminer_fast.config.schema import validate
from pvminer_fast.config.sections import DataConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import write_new

_PEOPLE = ("patient", "patient id", "participant", "participant id", "case", "user id", "author", "conversation id")
_FEWEST_GROUPS, _LONGEST_LABEL, _MOST_CODES = 10, 200, 500
_NO_LABELS = Codebook.model_validate({"codes": ["?"]})  # under which every label stays as it is
_CONFIG_NOTE = "# docs/config.md lists every key. Paths count from the folder in which you run a command.\n"
_CODEBOOK_NOTE = (
    "# Say what the task is, and describe each label as you would to a new annotator. The model reads all of it.\n"
)


def write_first_config(file: Path, folder: Path, model: str, reading: ReadingConfig) -> str:
    """Return what to tell the user."""
    data = DataConfig(train=file, **reading.model_dump(exclude_defaults=True))
    if (split := Split(data, "train")).holds_pairs:
        raise UserError(f"{file} holds pairs, which need no codebook. docs/pairs.md says how to train on them.")
    codebook = _codebook_for(split, resolve(file))
    settings: dict[str, Any] = data.model_dump(mode="json", exclude_defaults=True) | {
        "codebook": str(folder / "codebook.yaml")
    }
    notes = []
    try:
        messages = _read(split, codebook)
    except Unsettled:
        settings["disagreement"] = "majority"
        messages = _read(split := split.again(disagreement="majority"), codebook)
        notes.append("Annotators disagree, so the config keeps what most of them gave (data.disagreement).")
    if group_by := _people_column(split, codebook):
        settings["group_by"] = group_by
        notes.append(f"Messages with the same `{group_by}` will stay in one split (data.group_by).")
    config = {"model": model, "output_dir": str(folder / "run"), "data": settings}
    texts = {
        "config.yaml": _CONFIG_NOTE + _as_yaml(config),
        "codebook.yaml": _CODEBOOK_NOTE + _as_yaml(_values(codebook)),
    }
    write_new(
        {folder / name: text.encode() for name, text in texts.items()}, "Move it, or give --output another folder."
    )
    triples, path = sum(len(message.triples) for message in messages), shlex.quote(str(folder / "config.yaml"))
    labels = f"{len(codebook.codes)} Codes and {len(codebook.sub_codes)} Sub-codes"
    found = f"{len(messages):,} messages with {triples:,} triples, {labels}."
    steps = f"Describe the labels in {folder / 'codebook.yaml'}, and then run: pvminer-fast check --config {path}"
    return "\n".join([found, *notes, steps])


def _read(split: Split, codebook: Codebook, **settings: Any) -> list[Message]:
    return split.again(**settings).messages(codebook, (), strict=False)


def _triples(split: Split) -> list[Triple]:
    """Of every annotator."""
    messages = _read(split, _NO_LABELS, disagreement="first")
    return [mark.triple for one in messages for _, marks in one.versions or [("", one.marks)] for mark in marks]


def _codebook_for(split: Split, path: Path) -> Codebook:
    """PV-Miner's if the labels are of that, or else the project's own, or else the labels that occur."""
    triples, ours = _triples(split), Codebook.load("pv-miner")
    if not triples:
        raise UserError(f"{path} has no labels to make a codebook from. Annotate some messages first.")
    labels = {triple[:2] for triple in triples}
    if len(labels) > 2 and all(_is_of(ours, *label) for label in labels):
        return ours
    if (
        max(len(code + sub_code) for code, sub_code in labels) > _LONGEST_LABEL
        or len(Codebook.of(triples).codes) > _MOST_CODES
    ):
        raise UserError(f"The labels of {path} are too long or too many to be Codes. Check which column is `Code`.")
    if project_codes(path):
        listed = validate(Codebook, {"codes": read_codes(path)}, path)
        if all(_is_of(listed, *label) for label in labels):
            return listed
    return Codebook.of(sorted(triples))


def _is_of(codebook: Codebook, code: str, sub_code: str) -> bool:
    meanings = (
        codebook.meanings(code, None) if sub_code == NO_SUB_CODE else [codebook.respell(Triple(code, sub_code, ""))[:2]]
    )
    return any(codebook.allows(Triple(*meaning, ""), None) for meaning in meanings)


def _people_column(split: Split, codebook: Codebook) -> str | None:
    """One that every message fills, with enough values to split by."""
    for name in (name for name in _PEOPLE if name in split.first_row):
        try:
            messages = _read(split, codebook, group_by=name)
        except UserError:
            continue
        if len({message.group for message in messages}) >= _FEWEST_GROUPS:
            return name
    return None


def _values(codebook: Codebook) -> dict[str, Any]:
    """With a blank to fill in for each description."""
    codes = {}
    for name, code in codebook.codes.items():
        sub_codes = {} if [*code.sub_codes] == [NO_SUB_CODE] else code.sub_codes
        optional = {"direction": code.direction, "sub_codes": sub_codes}
        codes[name] = {"description": code.description} | {key: value for key, value in optional.items() if value}
    return codebook.model_dump(include={"version", "task", *["directions"] * codebook.has_directions}) | {
        "codes": codes
    }


def _as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)
