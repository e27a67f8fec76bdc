"""Writing a reply for each message as it comes, so that a stopped job continues."""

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
from pvminer_fast.annotations.tables import FORMAT_VERSION, json_line, resolve
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest
from pvminer_fast.files.locks import lock_file
from pvminer_fast.files.storage import check_version
from pvminer_fast.files.writing import open_private
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.local import LocalModel


class Predictor(Protocol):
    def identity(self) -> str:
        """Text that changes whenever the replies to the same prompts, under the same constraints, might."""

    def replies(self, messages: Sequence[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Each message's index and reply, in any order."""


def predict(
    predictor: Predictor, data: Path, prompter: Prompter, output: Path, *, overwrite: bool = False
) -> list[Reply]:
    """Write the predictions for `data` to `output`, keeping those already there for the same model and prompt.

    Any others there are an error, unless `overwrite` allows dropping them.
    """
    check_output(output, "key", [resolve(data)])
    messages = read_messages(data, None)
    identity = predictor.identity()
    keys = [xxhash.xxh3_128_hexdigest(json.dumps([identity, prompter.chat(message)]).encode()) for message in messages]
    if isinstance(predictor, LocalModel) and predictor.settings.constrained:  # a prompt need not show the constraints
        keys = [digest(key, Choices.of(one, prompter.codebook)) for key, one in zip(keys, messages, strict=True)]

    def row(index: int) -> dict[str, Any]:
        return prediction_row(messages[index], done[keys[index]]) | {"key": keys[index]}

    try:
        with lock_file(output), open_private(output) as file:
            done, whole_bytes = _read_progress(output)
            if (others := done.keys() - keys) and not overwrite:
                raise UserError(
                    f"{output} holds {len(others)} predictions from another model, prompt or setting. "
                    "Give another name, or --overwrite."
                )
            file.truncate(whole_bytes)
            waiting = list({key: index for index, key in enumerate(keys) if key not in done}.values())
            replies = predictor.replies([messages[index] for index in waiting], prompter) if waiting else ()
            for position, reply in tqdm(
                replies, "predict", len(waiting), unit="message", disable=not waiting, mininterval=1
            ):
                done[keys[waiting[position]]] = reply
                file.write(json_line(row(waiting[position])))
                file.flush()
            write_rows(output, map(row, range(len(messages))))
    except OSError as error:
        raise UserError(f"{error.filename or output}: {error.strerror or error}") from None
    return [done[key] for key in keys]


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
