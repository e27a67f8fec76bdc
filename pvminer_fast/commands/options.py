"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[str, typer.Option("--config", help="A YAML file, or a shipped config's name such as `demo`.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key.path=value.", show_default=False)]
Book = Annotated[str, typer.Option("--codebook", help="`pv-miner`, or a YAML file.")]
Data = Annotated[Path, typer.Option(help="A file of messages, or `sample`.")]
Gold = Annotated[Path, typer.Option(help="A file of annotated messages, or `sample`.")]
Predictions = Annotated[Path, typer.Option(help="What `predict` wrote, or any file of annotated messages.")]
Output = Annotated[Path, typer.Option(help="Where to write.")]
Template = Annotated[str | None, typer.Option(help="A prompt template in place of ours, as data.template.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Base = Annotated[str | None, typer.Option(help="Where the adapter's base model is, if it has moved.")]
