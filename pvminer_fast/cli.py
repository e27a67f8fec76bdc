"""The `pvminer-fast` command."""

import errno
import logging
import sys

import typer

from pvminer_fast.commands import method, plan, training
from pvminer_fast.errors import UserError

app = typer.Typer(
    help="Train an LLM to extract (Code, Sub-code, Span) triples with PVminerLLM2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # rich tracebacks can print local variables, and so patient text
)
for group in (training, method, plan):
    app.add_typer(group.app)


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("pvminer_fast")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="pvminer-fast")
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            raise
        sys.exit(f"error: {error.filename or 'writing a file'}: {error.strerror}. Mend that and run the command again.")
