"""The `pvminer-fast` command."""

import atexit
import errno
import gc
import logging
import os
import resource
import signal
import sys
from typing import NoReturn

import typer

from pvminer_fast.commands import compare, method, plan, predict, training
from pvminer_fast.errors import STOPPED_STATUS, Stopped, UserError
from pvminer_fast.files.redaction import describe, redacted_output
from pvminer_fast.files.storage import reading_group
from pvminer_fast.training.stopping import handling

_MENDABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_BETWEEN_FULL_COLLECTIONS = 200  # collections of the younger objects. Importing PyTorch and the rest takes fewer

app = typer.Typer(
    help="Train an LLM to extract (Code, Sub-code, Span) triples with PVminerLLM2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # rich tracebacks can print local variables, and so patient text
)
for group in (training, method, predict, compare, plan):
    app.add_typer(group.app)


def _exit_stopped(stop: Stopped) -> NoReturn:
    os.write(2, f"{stop}\n".encode())  # a signal can arrive in the middle of a `print`
    sys.exit(STOPPED_STATUS)


def _stop_now(number: int, frame: object) -> None:
    """Outside training there is nothing to save first, as every file is written whole or not at all."""
    _exit_stopped(Stopped(f"({signal.Signals(number).name})"))


def main(arguments: list[str] | None = None) -> None:
    log = logging.getLogger("pvminer_fast")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))  # a core holds the data
    try:
        reading_group()  # a wrong name is refused before the work, not at its first file
        with redacted_output(), handling([signal.SIGTERM, signal.SIGUSR1], _stop_now):
            app(arguments, prog_name="pvminer-fast")
    except Stopped as stop:
        _exit_stopped(stop)
    except UserError as error:
        sys.exit(f"error: {error}")
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        if isinstance(error, OSError) and error.errno in _MENDABLE:
            place = error.filename or "writing a file"
            sys.exit(f"error: {place}: {error.strerror}. Mend that and run the command again.")
        sys.exit(f"{describe(error)}error: this was not expected. Please report it with the lines above.")


def program(arguments: list[str] | None = None) -> None:
    """`main` in a process of its own, which spends no seconds on collecting the libraries' million objects."""
    gc.set_threshold(*gc.get_threshold()[:2], _BETWEEN_FULL_COLLECTIONS)
    atexit.register(_leave_objects_to_the_system)  # the handlers of later imports run before it
    main(arguments)


def _leave_objects_to_the_system() -> None:
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or Triton lists its own objects as leaks
