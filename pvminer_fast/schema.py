"""Typed settings from YAML, with errors that name the key."""

import difflib
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pvminer_fast.errors import UserError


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
                raise ValueError(f"unknown key `{key}`. {hint}")
        return values


SectionT = TypeVar("SectionT", bound=Section)


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets the last of two equal keys win, which would silently drop a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str | Path) -> Any:
    try:
        return yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}. Mend the YAML.") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not YAML text. Save it as UTF-8.") from None


def validate(kind: type[SectionT], values: Any, source: str | Path) -> SectionT:
    """Build `kind`, or raise a UserError with a line for each bad key."""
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
