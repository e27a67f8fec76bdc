"""Keeping patient text out of what other code prints.

An exception, a warning or a library's log line can quote the value at hand. Its words are shown only if they come
from a library that never sees text; otherwise we show its kind and where it arose.
"""

import logging
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DEBUG_VARIABLE = "PVMINER_DEBUG"
WITHHELD = f"(withheld, as it could quote patient text; {DEBUG_VARIABLE}=1 shows it)"
_NUMERIC_CODE = re.compile(
    r"(site|dist)-packages/(torch|triton|deepspeed|liger_kernel|flash_attn|peft|accelerate|safetensors|huggingface_hub"
    r"|transformers(?!/.*(tokenization|chat_template)))/|/pvminer_kernels/"
)


def _may_quote_text(source_file: str) -> bool:
    return os.environ.get(DEBUG_VARIABLE) != "1" and not _NUMERIC_CODE.search(source_file)


def describe(error: BaseException) -> str:
    """The traceback of `error` and of its causes, without local values or any message that could quote text."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\nThat led to:\n\n".join(map(_describe_one, reversed(chain)))


def _describe_one(error: BaseException) -> str:
    frames, kind = traceback.extract_tb(error.__traceback__), type(error)
    harmless = isinstance(error, ImportError) or kind.__module__.partition(".")[0] == "torch"  # such as CUDA's errors
    message = str(error)
    if message and not harmless and _may_quote_text(frames[-1].filename if frames else ""):
        message = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else WITHHELD
    return f"Traceback (most recent call last):\n{''.join(frames.format())}{kind.__name__}: {message}\n"


@contextmanager
def redacted_output() -> Iterator[None]:
    """Apply the rule to warnings, libraries' logs, and exceptions in threads and finalisers."""
    format_warning, make_record = warnings.formatwarning, logging.getLogRecordFactory()
    hooks = threading.excepthook, sys.unraisablehook

    def warning(message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None) -> str:
        return format_warning(WITHHELD if _may_quote_text(filename) else message, category, filename, lineno, line)

    def record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        made = make_record(*arguments, **keywords)
        if not str(made.name).startswith("pvminer_fast") and _may_quote_text(made.pathname):
            made.msg, made.args, made.exc_info = f"{made.name}: {made.levelname.lower()} {WITHHELD}", (), None
        return made

    def stray(report: Any) -> None:
        if report.exc_value is not None:
            print(describe(report.exc_value), end="", file=sys.stderr)

    warnings.formatwarning, threading.excepthook, sys.unraisablehook = warning, stray, stray
    logging.setLogRecordFactory(record)
    try:
        yield
    finally:
        warnings.formatwarning = format_warning
        threading.excepthook, sys.unraisablehook = hooks
        logging.setLogRecordFactory(make_record)
