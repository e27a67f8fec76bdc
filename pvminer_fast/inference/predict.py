"""Predictions for messages: in memory, or in a file that takes each as it comes, so that a stopped job continues."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import xxhash
from tqdm import tqdm

from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.outputs import check_output, write_rows
from pvminer_fast.annotations.predictions import Reply, prediction_row, read_confidences
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.tables import FORMAT_VERSION, Data, json_line, source_of
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest
from pvminer_fast.files.locks import lock_file
from pvminer_fast.files.storage import check_version
from pvminer_fast.files.writing import open_private
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.local import LocalModel


class Predictor(Protocol):
    def identity(self) -> str:
        """Text that changes whenever the replies to the same prompts, under the same constraints, might."""

    def replies(self, messages: Sequence[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Each message's index and reply, in any order."""


class Predictions:
    """The replies to some messages, each under a key that digests the model and the prompt."""

    def __init__(self, predictor: Predictor, messages: Sequence[Message], prompter: Prompter) -> None:
        self.predictor, self._messages, self._prompter = predictor, messages, prompter
        if isinstance(predictor, LocalModel):
            predictor.check(prompter, messages)
        identity = predictor.identity()
        keys = [xxhash.xxh3_128_hexdigest(json.dumps([identity, prompter.chat(one)]).encode()) for one in messages]
        if isinstance(predictor, LocalModel) and predictor.settings.constrained:  # a prompt need not show constraints
            keys = [digest(key, Choices.of(one, prompter.codebook)) for key, one in zip(keys, messages, strict=True)]
        self.keys = keys
        self.done = {
            key: Reply(serialise(()), False) for key, one in zip(keys, messages, strict=True) if not one.wording
        }

    def ask(self) -> Iterator[dict[str, Any]]:
        """Ask for what is not done, once for each prompt, and yield each reply's row as it comes."""
        if waiting := list({key: index for index, key in enumerate(self.keys) if key not in self.done}.values()):
            replies = self.predictor.replies([self._messages[index] for index in waiting], self._prompter)
            for position, reply in tqdm(replies, "predict", len(waiting), unit="message", mininterval=1):
                self.done[self.keys[waiting[position]]] = reply
                yield self._row(waiting[position])

    def replies(self) -> list[Reply]:
        return [self.done[key] for key in self.keys]

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(self._row, range(len(self.keys)))

    def _row(self, index: int) -> dict[str, Any]:
        key = self.keys[index]
        return prediction_row(self._messages[index], self.done[key], self._prompter.codebook) | {"key": key}


def predict_messages(predictor: Predictor, messages: Sequence[Message], prompter: Prompter) -> Predictions:
    """Predict in memory. Nothing is written."""
    predictions = Predictions(predictor, messages, prompter)
    for _ in predictions.ask():
        pass
    return predictions


def predict_file(
    predictor: Predictor, data: Data, prompter: Prompter, output: Path, *, overwrite: bool = False
) -> Predictions:
    """Write the predictions for `data` to `output`, keeping those already there for the same model and prompt.

    Any others there are an error, unless `overwrite` allows dropping them. A served model is known only by its name,
    so for an endpoint `overwrite` keeps nothing.
    """
    check_output(output, "key", [source_of(data)])
    predictions = Predictions(predictor, read_messages(data, None), prompter)
    complete_file(predictions, output, overwrite=overwrite)
    return predictions


def predict(
    predictor: Predictor, data: Data, prompter: Prompter, output: Path, *, overwrite: bool = False
) -> list[Reply]:
    """As `predict_file`, returning each message's reply."""
    return predict_file(predictor, data, prompter, output, overwrite=overwrite).replies()


def complete_file(predictions: Predictions, output: Path, *, overwrite: bool = False) -> None:
    """Take the replies that `output` holds, and add the rest to it. `check_output` must have passed it."""
    try:
        with lock_file(output), open_private(output) as file:
            afresh = overwrite and isinstance(predictions.predictor, Endpoint)
            stored, whole_bytes = ({}, 0) if afresh else _read_progress(output)
            if (others := stored.keys() - predictions.keys) and not overwrite:
                raise UserError(
                    f"{output} holds {len(others)} predictions from another model, prompt or setting. "
                    "Give another name, or --overwrite."
                )
            predictions.done |= stored
            for count, row in enumerate(predictions.ask()):
                if not count:  # not before, so that a server which is down costs no earlier prediction
                    file.truncate(whole_bytes)
                file.write(json_line(row))
                file.flush()
            write_rows(output, predictions.rows())
    except OSError as error:
        raise UserError(f"{error.filename or output}: {error.strerror or error}") from None


def _read_progress(path: Path) -> tuple[dict[str, Reply], int]:
    """The replies written so far by key, and where they end: a killed job can leave half a line after them."""
    done, end = {}, 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                check_version(path, row["format_version"], FORMAT_VERSION)
                done[row["key"]] = Reply(row["output"], row["cut_off"], read_confidences(row.get("triples")))
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{path}, row {number} is damaged. Remove the row, or give another name.") from None
            end += len(line)
    return done, end
