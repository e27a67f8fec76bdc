"""Typed settings from YAML, with errors that name the key."""

import difflib
import re
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pvminer_fast.errors import UserError
from pvminer_fast.storage import check_version
from pvminer_fast.text_files import MAX_SETTINGS_BYTES, decode

MAX_DEPTH = 50
MAX_VALUES = 200_000  # with each alias written out
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}")
_TAG = "tag:yaml.org,2002:"


def _quoted(key: str) -> str:
    """A file of messages can be given for one of settings, and any of its lines with a colon then has a key."""
    return f"`{key}`" if re.fullmatch(r"[a-z0-9_.-]{1,40}", key) else "(not shown, as it may be a message's text)"


class Section(BaseModel):
    """A group of settings in which an unknown key is an error that suggests the nearest one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"Did you mean `{nearest[0]}`?" if nearest else f"The keys are {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key {f'`{key}`' if nearest else _quoted(str(key))}. {hint}")
        return values


SectionT = TypeVar("SectionT", bound=Section)


class _Extent(NamedTuple):
    """Of a YAML value with its aliases written out."""

    depth: int
    values: int
    characters: int


class _Loader(yaml.SafeLoader):
    """PyYAML within limits, and without those of its habits that change a value silently."""

    def __init__(self, text: str, as_written: bool) -> None:
        super().__init__(text)
        self._as_text = {"timestamp", "value", *(("bool", "float") if as_written else ())}
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._values = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """`010` is not octal, `12:30` not a number and `2027-01-02` not a date. A setting's type converts them."""
        tag = super().resolve(kind, value, implicit).removeprefix(_TAG)
        return _TAG + ("str" if tag in self._as_text or (tag == "int" and not _DECIMAL.fullmatch(value)) else tag)

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        self._depth, self._values = self._depth + 1, self._values + 1
        _check_extent(_Extent(self._depth, self._values, 0), mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = _check_extent(self._measure(node), mark)
        elif node not in self._extents:
            raise yaml.MarkedYAMLError(problem="an alias stands inside its own anchor", problem_mark=mark)
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            if re.search(r"[\ud800-\udfff]", node.value):
                raise yaml.MarkedYAMLError(problem="an escape gives half of a character", problem_mark=node.start_mark)
            return _Extent(1, 1, len(node.value))
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        depths, values, characters = zip((0, 1, 0), *(self._extents[child] for child in children), strict=True)
        return _Extent(max(depths) + 1, sum(values), sum(characters))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # as from `!!int ten`
            raise yaml.MarkedYAMLError(
                problem="a value is not of its tag's type", problem_mark=node.start_mark
            ) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets the last of two equal keys win, which would silently drop a whole section."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {_quoted(key.value)} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return node


def _check_extent(extent: _Extent, mark: Any) -> _Extent:
    limits = _Extent(MAX_DEPTH, MAX_VALUES, MAX_SETTINGS_BYTES)
    for found, limit, what in zip(extent, limits, ("levels of nesting", "values", "characters"), strict=True):
        if found > limit:
            raise yaml.MarkedYAMLError(problem=f"more than {limit:,} {what}, aliases included", problem_mark=mark)
    return extent


def parse_yaml(text: str | bytes, source: str | Path, *, as_written: bool = False) -> Any:
    """With `as_written`, for a file of names, `No` and `1.10` stay text too."""
    if len(text) > MAX_SETTINGS_BYTES:
        raise UserError(f"{source} is larger than {MAX_SETTINGS_BYTES >> 20} MiB. Check that it is the right file.")
    text = decode(text, source) if isinstance(text, bytes) else text
    try:
        return _Loader(text, as_written).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Its no-break spaces do not count as spaces." if "\u00a0" in text else ""
        problem = re.sub(r"""(alias|tag|handle) ['"].*""", r"\1", str(error.problem))  # without the file's words
        raise UserError(f"{source}{line}: {problem}. Mend the YAML.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two from an escape that names no character
        raise UserError(f"{source} is not YAML text. Save it as UTF-8, without control characters.") from None


def with_numbers(value: Any) -> Any:
    """For settings that have no schema here: YAML takes `5e8` for text, as it has no point."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def validate(kind: type[SectionT], values: Any, source: str | Path) -> SectionT:
    """Build `kind`, or raise a UserError with a line for each bad key."""
    if "version" in kind.model_fields and isinstance(values, dict) and isinstance(values.get("version"), int):
        check_version(Path(source), values["version"], kind.model_fields["version"].default)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for item in error.errors(include_input=False):
            # pydantic adds a step to the location for each member of a union, such as `literal['auto']`.
            steps = [str(step) for step in item["loc"] if not any(mark in str(step) for mark in ("[", "constrained-"))]
            key = ".".join(step for step in steps if step != "bool")
            message = "this key is required" if item["type"] == "missing" else item["msg"]
            problems.setdefault(key, []).append(message.removeprefix("Value error, ").removeprefix("Input "))
        lines = (": ".join(filter(None, [str(source), key, ", or ".join(found)])) for key, found in problems.items())
        raise UserError("\n".join(lines)) from None


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`base` with the keys of `over` laid on it, section by section."""
    merged = dict(base)
    for key, value in over.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_sections else value
    return merged
