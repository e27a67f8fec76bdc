"""Reading a config from a file, with overrides."""

from collections.abc import Sequence
from pathlib import Path

from pvminer_fast.config.root import Config
from pvminer_fast.config.schema import merge, validate
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text


def shipped_configs() -> dict[str, Path]:
    """`configs/` is installed inside the package, and lies beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.yaml")}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, or a shipped config by name, and apply `key.path=value` overrides."""
    shipped = shipped_configs()
    path = Path(source).expanduser()
    if not path.is_file() and str(source) not in shipped:
        raise UserError(f"{source}: no such config file. Give a YAML file's path, or a shipped name such as `demo`.")
    values = parse_yaml(read_text(path if path.is_file() else shipped[str(source)]), source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold `key: value` lines, with at least model, output_dir and data.train.")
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
