"""Reading a config from a file, with overrides."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from pvminer_fast.config.root import Config
from pvminer_fast.config.schema import merge, validate
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text

type ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config


def shipped_configs() -> dict[str, Path]:
    """`configs/` is installed inside the package, and lies beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Take a YAML file, a shipped config's name, a dict or a Config, and apply `key.path=value` overrides."""
    if isinstance(source, Config) and not overrides:
        return source
    if isinstance(source, Config | Mapping):
        values = source.model_dump(mode="json", exclude_unset=True) if isinstance(source, Config) else _plain(source)
        return _build(values, overrides, "config")
    shipped, path = shipped_configs(), Path(source).expanduser()
    if not path.is_file() and str(source) not in shipped:
        raise UserError(f"{source}: no such config file. Give a YAML file's path, or a shipped name such as `demo`.")
    values = parse_yaml(read_text(path if path.is_file() else shipped[str(source)]), str(source))
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold `key: value` lines, with at least model, output_dir and data.train.")
    return _build(values, overrides, str(source))


def _plain(value: Any) -> Any:
    """As YAML would give it: with dicts for mappings, and text for paths."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, PathLike) else value


def _build(values: dict[str, Any], overrides: Sequence[str], source: str) -> Config:
    values = {key: value for key, value in values.items() if value is not None or key == "lora"}
    if isinstance(values.get("objective"), str):
        values["objective"] = {"name": values["objective"]}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"`{override}` is not an override. Write it as key.path=value.")
        value = parse_yaml(text, key)
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value)
    return validate(Config, values, source)
