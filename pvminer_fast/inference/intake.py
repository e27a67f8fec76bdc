"""The input of a job that writes a file."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, count, islice

from pvminer_fast.annotations.messages import Message, stream_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.tables import Row
from pvminer_fast.inference.asking import Entry, Predictor, check_prompt, keys_for
from pvminer_fast.inference.scratch import Shelf

_CHUNK = 1000  # messages that are read and checked together


class Intake:
    """The data is read once, and no further than it is needed. What has been read is on disk."""

    def __init__(
        self, predictor: Predictor, rows: Iterable[Row], prompter: Prompter, database: sqlite3.Connection
    ) -> None:
        self._predictor, self._prompter, self.ended = predictor, prompter, False
        self._messages, self._keys = Shelf[Message](database, "messages"), Shelf[str](database, "keys")
        self._unread = (message for message, _ in stream_messages(rows, self._messages, prompter.context))

    @cached_property
    def _key_of(self) -> Callable[[Message], str]:  # not before the first rows have passed, as it reads the weights
        return keys_for(self._predictor, self._prompter).of

    def __len__(self) -> int:
        return len(self._keys)

    def read(self) -> list[Entry]:
        messages = list(islice(self._unread, _CHUNK))
        self.ended = len(messages) < _CHUNK
        check_prompt(self._predictor, messages, self._prompter)
        entries = list(map(Entry, count(len(self)), map(self._key_of, messages), messages))
        for entry in entries:
            self._keys[entry.position] = entry.key
        return entries

    def so_far(self) -> Iterator[Entry]:
        return map(Entry, count(), self._keys.values(), self._messages.values())

    def __iter__(self) -> Iterator[Entry]:
        return chain(self.so_far(), chain.from_iterable(iter(self.read, [])))
