"""Predictions for messages: in memory, or in a file that takes each as it comes, so that a stopped job continues."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.outputs import check_output
from pvminer_fast.annotations.predictions import Reply, stored_reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.tables import Columns, Data, json_line, read_rows, source_of
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.errors import UserError
from pvminer_fast.files.locks import lock_file
from pvminer_fast.files.writing import open_private, write_bytes
from pvminer_fast.inference.asking import Entry, Predictor, ask, check_prompt, count_waiting, keys_for
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.intake import Intake
from pvminer_fast.inference.progress import Progress
from pvminer_fast.inference.scratch import scratch_beside
from pvminer_fast.inference.votes import vote_again

CHECKED_FIRST = 20_000  # messages that are read before any is asked, so that a mistake in a small file costs no wait
_NO_TRIPLES = Reply(serialise(()), False)  # the reply to a blank text


@dataclass(frozen=True)
class Predictions:
    rows: Callable[[], Iterator[dict[str, Any]]]  # one for each message, in order

    def replies(self) -> list[Reply]:
        return list(map(stored_reply, self.rows()))


def predict_messages(predictor: Predictor, messages: Sequence[Message], prompter: Prompter) -> Predictions:
    """Predict in memory. Nothing is written."""
    check_prompt(predictor, messages, prompter)
    entries = list(map(Entry, count(), map(keys_for(predictor, prompter).of, messages), messages))
    done: dict[str, Reply] = {}
    for entry, reply in ask(predictor, entries, prompter, done, count_waiting(entries, done)):
        done[entry.key] = reply
    return Predictions(
        lambda: (one.row(done[one.key] if one.message.wording else _NO_TRIPLES, prompter) for one in entries)
    )


def predict_file(
    predictor: Predictor,
    data: Data,
    prompter: Prompter,
    output: Path,
    *,
    overwrite: bool = False,
    columns: Columns | None = None,
) -> Predictions:
    """Write the predictions for `data` to `output`, keeping those already there for the same model and prompt.

    Any others there are an error, unless `overwrite` allows dropping them. A served model is known only by its name,
    so for an endpoint `overwrite` keeps nothing.
    """
    check_output(output, "key", [source_of(data)])
    try:
        with lock_file(output), scratch_beside(output) as database:
            given = Intake(predictor, read_rows(data, columns), prompter, database)
            while len(given) < CHECKED_FIRST and given.read():
                pass
            with open_private(output) as writer, output.open("rb") as reader:
                progress = Progress(writer, reader, database)
                if not (overwrite and isinstance(predictor, Endpoint)):
                    progress.load(output)
                if not overwrite:
                    _refuse_others(given, progress, output)
                total = count_waiting(given.so_far(), progress) if given.ended else None
                for entry, reply in ask(predictor, given, prompter, progress, total):
                    progress.add(entry.row(reply, prompter), entry.position)
                write_bytes(output, (_line(entry, progress, prompter, predictor) for entry in given.so_far()))
    except OSError as error:
        if error.strerror != os.strerror(error.errno or 0):
            raise  # a library's own words, which could quote a message
        raise UserError(f"{error.filename or output}: {error.strerror}") from None
    return Predictions(partial(_rows_in, output.absolute()))


def predict(
    predictor: Predictor, data: Data, prompter: Prompter, output: Path, *, overwrite: bool = False
) -> list[Reply]:
    """As `predict_file`, returning each message's reply."""
    return predict_file(predictor, data, prompter, output, overwrite=overwrite).replies()


def _refuse_others(given: Intake, progress: Progress, output: Path) -> None:
    """Read on until each stored prediction has met its message. After a stop, that is as far as the job had come."""
    for entry in given if progress.unclaimed else ():
        progress.claim(entry.key)
        if not progress.unclaimed:
            return
    if progress.unclaimed:
        raise UserError(
            f"{output} holds {progress.unclaimed} predictions from another model, prompt or setting. "
            "Give another name, or --overwrite."
        )


def _line(entry: Entry, progress: Progress, prompter: Prompter, predictor: Predictor) -> bytes:
    if not entry.message.wording:
        return json_line(entry.row(_NO_TRIPLES, prompter))
    line, written_for = progress.find(entry.key)
    if written_for == entry.position:
        return line
    if (reply := stored_reply(json.loads(line))).samples or reply.windows:
        reply = vote_again(reply, entry.message.text, prompter.codebook, predictor.rule)
    return json_line(entry.row(reply, prompter))


def _rows_in(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for row in map(json.loads, file):
            del row["format_version"]
            yield row
