"""Typed settings, with errors that name the key."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pvminer_fast.config.yaml_text import quoted_key
from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version

_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}")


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
                raise ValueError(f"unknown key {f'`{key}`' if nearest else quoted_key(str(key))}. {hint}")
        return values


def with_numbers(value: Any) -> Any:
    """For settings that have no schema here: YAML takes `5e8` for text, as it has no point."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def validate[SectionT: Section](kind: type[SectionT], values: Any, source: str | Path) -> SectionT:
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


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as `key.path` and value."""
    for key, value in values.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
