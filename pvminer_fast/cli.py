"""The `pvminer-fast` command."""

import errno
import logging
import resource
import sys

import typer

from pvminer_fast.commands import compare, method, plan, predict, training
from pvminer_fast.errors import UserError
from pvminer_fast.files.redaction import describe, redacted_output
from pvminer_fast.files.storage import reading_group

_MENDABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)

app = typer.Typer(
    help="Train an LLM to extract (Code, Sub-code, Span) triples with PVminerLLM2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # rich tracebacks can print local variables, and so patient text
)
for group in (training, method, predict, compare, plan):
    app.add_typer(group.app)


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("pvminer_fast")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # a core holds the data
    try:
        reading_group()  # a wrong name is refused before the work, not at its first file
        with redacted_output():
            app(arguments, prog_name="pvminer-fast")
    except UserError as error:
        sys.exit(f"error: {error}")
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        if isinstance(error, OSError) and error.errno in _MENDABLE:
            place = error.filename or "writing a file"
            sys.exit(f"error: {place}: {error.strerror}. Mend that and run the command again.")
        sys.exit(f"{describe(error)}error: this was not expected. Please report it with the lines above.")
