"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from pvminer_fast.config.sections import Disagreement
from pvminer_fast.errors import UserError

ConfigFile = Annotated[str, typer.Option("--config", help="A YAML file, or a shipped config's name such as `demo`.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings as key.path=value.", show_default=False)]
Book = Annotated[str, typer.Option("--codebook", help="`pv-miner`, a YAML file, a sheet or a project.")]
Data = Annotated[Path, typer.Option(help="A file of messages, or `sample`.")]
Gold = Annotated[Path, typer.Option(help="A file of annotated messages, or `sample`.")]
Predictions = Annotated[Path, typer.Option(help="What `predict` wrote, or any file of annotated messages.")]
Output = Annotated[Path, typer.Option(help="Where to write.")]
Template = Annotated[str | None, typer.Option(help="A prompt template in place of ours, as data.template.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Base = Annotated[str | None, typer.Option(help="Where the adapter's base model is, if it has moved.")]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", help="One of your own headers, as ours=theirs: text=Body.", show_default=False),
]
Settle = Annotated[Disagreement, typer.Option("--disagreement", help="What to keep where annotators disagree.")]


def column_names(given: list[str] | None) -> dict[str, str]:
    pairs = [one.partition("=") for one in given or ()]
    names = {ours.strip(): theirs.strip() for ours, _, theirs in pairs}
    if len(names) < len(pairs) or not all([*names, *names.values()]):
        raise UserError("--column takes ours=theirs, such as `text=Message body`, once for each of ours.")
    return names
