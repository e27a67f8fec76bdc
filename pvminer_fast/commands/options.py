"""Options that several commands share."""

from typing import Annotated

import typer

ConfigFile = Annotated[str, typer.Option("--config", help="A YAML file, or a shipped config's name such as `demo`.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key.path=value.", show_default=False)]
