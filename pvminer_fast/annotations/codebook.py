"""The labels that a model may use. docs/codebook.md describes the file."""

import difflib
from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pvminer_fast.annotations.code_lists import PATH_MARK, read_codes, split_path
from pvminer_fast.annotations.tables import DATA_FOLDER, fold
from pvminer_fast.annotations.tools.tasks import JOINER
from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple
from pvminer_fast.config.schema import Section, validate
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text

Direction = Literal["Y", "N"]
_DIRECTIONS: dict[str, Direction] = {
    "y": "Y",
    "yes": "Y",
    "true": "Y",
    "1": "Y",
    "n": "N",
    "no": "N",
    "false": "N",
    "0": "N",
}
_BLANKS = ("", "none", "na", "n/a", "#n/a", "null", "nan")


def is_blank(label: str) -> bool:
    """Whether a cell says, in one of the usual ways, that it has no label."""
    return fold(label) in _BLANKS


def as_direction(value: Any) -> Direction | None:
    """Y or N from a cell or a YAML value, or None from a blank one."""
    if is_blank(str(value)):
        return None
    if fold(str(value)) not in _DIRECTIONS:
        raise ValueError("should be Y or N")
    return _DIRECTIONS[fold(str(value))]


def _as_labels(labels: Any) -> Any:
    """Accept a list of names, or nothing, in place of a mapping from names to what describes them."""
    if isinstance(labels, list):
        if any(isinstance(item, list) for item in labels):
            raise ValueError("should be a list of names, with no list inside it")
        labels = {name: None for name in labels if isinstance(name, str | int)} | {
            name: value for item in labels if isinstance(item, dict) for name, value in item.items()
        }
    if not isinstance(labels, dict):
        return labels or {}
    if None in labels:
        raise ValueError("YAML reads a bare null as something other than a name. Put it in quotes")
    if len({fold(str(name)) for name in labels} - {""}) < len(labels):
        raise ValueError("a label is blank, or two differ only in case, spaces, hyphens or underscores. Rename one")
    return {str(name).strip(): "" if value is None else value for name, value in labels.items()}


class Code(Section):
    description: Annotated[str, BeforeValidator(lambda text: text or "")] = ""
    direction: Annotated[Direction | None, BeforeValidator(as_direction)] = None
    sub_codes: Annotated[dict[str, str], BeforeValidator(_as_labels)] = Field(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _from_description(cls, values: Any, build: Any) -> Any:
        return build({"description": values} if isinstance(values, str) else values)


class Directions(Section):
    Y: str = "provider to patient"
    N: str = "patient to provider"


class Codebook(Section):
    version: Literal[1] = 1
    task: str = "Label the message below."
    directions: Directions = Directions()
    codes: Annotated[dict[str, Code], Field(min_length=1)]

    _read_codes = field_validator("codes", mode="before")(_as_labels)

    @classmethod
    def load(cls, source: "str | PathLike[str] | Self") -> Self:
        """Read `pv-miner`, a YAML file, a sheet or an annotation tool's project."""
        if not isinstance(source, str | PathLike):
            return source
        source = str(source)
        path = DATA_FOLDER / "pv-miner.yaml" if source == "pv-miner" else Path(source).expanduser()
        if not path.exists():
            raise UserError(f"{source}: no such codebook. Give `pv-miner` or a file's path.")
        codes = read_codes(path)
        return validate(
            cls, {"codes": codes} if codes else parse_yaml(read_text(path), source, as_written=True), source
        )

    @classmethod
    def of(cls, triples: Iterable[Triple]) -> Self:
        """The labels that occur, each in the spelling that comes first."""
        codes: dict[str, tuple[str, dict[str, str]]] = {}
        for code, sub_code, _ in (triple for triple in triples if fold(triple.code)):
            code, sub_code = split_path(code) if is_blank(sub_code) else (code, sub_code)
            own = codes.setdefault(fold(code), (code, {}))[1]
            own.setdefault(fold(sub_code) or fold(NO_SUB_CODE), sub_code if fold(sub_code) else NO_SUB_CODE)
        return cls.model_validate({"codes": {code: {"sub_codes": [*own.values()]} for code, own in codes.values()}})

    @cached_property
    def has_directions(self) -> bool:
        return any(code.direction for code in self.codes.values())

    @cached_property
    def sub_codes(self) -> tuple[str, ...]:
        """Every Sub-code once, in the file's order, without `None`."""
        names = dict.fromkeys(name for code in self.codes.values() for name in code.sub_codes)
        return tuple(name for name in names if name != NO_SUB_CODE)

    def codes_for(self, direction: Direction | None) -> list[str]:
        return [name for name, code in self.codes.items() if direction is None or code.direction in (None, direction)]

    def sub_codes_of(self, code: str) -> list[str]:
        return list(self.codes[code].sub_codes) or [NO_SUB_CODE]

    def allows(self, triple: Triple, direction: Direction | None) -> bool:
        return triple.code in self.codes_for(direction) and triple.sub_code in self.sub_codes_of(triple.code)

    def problem(self, triple: Triple, direction: Direction | None) -> str:
        """Why `allows` refuses the triple. A wrong label may be patient text, and is never quoted."""
        if triple.code not in self.codes:
            return f"a Code is not in the codebook. {_hint(triple.code, self.codes)}"
        if triple.sub_code not in (allowed := self.sub_codes_of(triple.code)):
            return f"a Sub-code is missing or not one of {triple.code}'s. {_hint(triple.sub_code, allowed)}"
        return f"{triple.code} does not apply where TO_PAT_YN is {direction}. Mend the Code or the direction."

    def respell(self, triple: Triple) -> Triple:
        """The triple with its labels spelt as the codebook spells them, whatever their case and spacing."""
        code, sub_codes = self._spellings.get(fold(triple.code), (triple.code, {}))
        otherwise = NO_SUB_CODE if is_blank(triple.sub_code) else triple.sub_code
        return Triple(code, sub_codes.get(fold(triple.sub_code), otherwise), triple.span)

    def meanings(self, label: str, direction: Direction | None) -> list[tuple[str, str]]:
        """The Codes and Sub-codes that a tool's label can stand for. Folders at the start of a path do not count."""
        names = PATH_MARK.split(label)
        for at, name in enumerate(names):
            code, sub_codes = self._spellings.get(fold(name), ("", {}))
            rest = fold(JOINER.join(names[at + 1 :]))
            if code and (not rest or rest in sub_codes):
                return [(code, sub_codes.get(rest, NO_SUB_CODE))]
        owners = [(code, own[fold(label)]) for code, own in self._spellings.values() if fold(label) in own] or [
            (code, name)  # brat's labels leave out the types above them
            for code, own in self._spellings.values()
            for folded, name in own.items()
            if folded.endswith(f">{fold(label)}")
        ]
        return [labels for labels in owners if labels[0] in self.codes_for(direction)] or owners

    @cached_property
    def _spellings(self) -> dict[str, tuple[str, dict[str, str]]]:
        return {fold(code): (code, {fold(name): name for name in self.sub_codes_of(code)}) for code in self.codes}


def _hint(label: str, allowed: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(label[:200], list(allowed), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of {', '.join(allowed)}."
