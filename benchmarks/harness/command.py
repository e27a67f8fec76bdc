"""Starting one of the suite's commands."""

import sys
from collections.abc import Callable

import typer

from pvminer_fast.errors import UserError


def run_command(function: Callable[..., None], name: str) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(function)
    try:
        app(prog_name=name)
    except UserError as error:
        sys.exit(f"error: {error}")
