"""The output of a job that is under way: a row for each reply in the order of arrival, found again by its key."""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any, BinaryIO

from pvminer_fast.annotations.predictions import stored_reply
from pvminer_fast.annotations.tables import FORMAT_VERSION, json_line
from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version


class Progress:
    """`writer` appends to the file that `reader` reads. Rows that are not `load`ed go when the first is added."""

    def __init__(self, writer: BinaryIO, reader: BinaryIO, database: sqlite3.Connection) -> None:
        self._writer, self._reader, self._run = writer, reader, database.execute
        self._end, self._added = 0, False
        self.unclaimed = 0  # keys of an earlier job that no message has had so far
        self._run("CREATE TABLE lines (key TEXT PRIMARY KEY, start, size, position, claimed) WITHOUT ROWID")

    def load(self, path: Path) -> None:
        """Take in an earlier job's rows. A killed one can leave half a line after them."""
        for number, line in enumerate(self._reader, 1):
            if not line.endswith(b"\n"):
                break
            try:
                row = json.loads(line)
                check_version(path, row["format_version"], FORMAT_VERSION)
                stored_reply(row)
                self._note(str(row["key"]), line, None)
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{path}, row {number} is damaged. Remove the row, or give another name.") from None
        (self.unclaimed,) = self._run("SELECT count(*) FROM lines").fetchone()

    def claim(self, key: str) -> None:
        if self.unclaimed:
            self.unclaimed -= self._run("UPDATE lines SET claimed = 1 WHERE key = ? AND NOT claimed", (key,)).rowcount

    def __contains__(self, key: object) -> bool:
        return bool(self._run("SELECT 1 FROM lines WHERE key = ?", (key,)).fetchone())

    def add(self, row: dict[str, Any], position: int) -> None:
        if not self._added:  # not before, so that a server which is down costs no earlier prediction
            self._writer.truncate(self._end)
            self._added = True
        self._writer.write(line := json_line(row))
        self._writer.flush()
        self._note(row["key"], line, position)

    def find(self, key: str) -> tuple[bytes, int | None]:
        """The key's line, and the position of the message that it was written for if this job wrote it."""
        start, size, position = self._run("SELECT start, size, position FROM lines WHERE key = ?", (key,)).fetchone()
        return os.pread(self._reader.fileno(), size, start), position

    def _note(self, key: str, line: bytes, position: int | None) -> None:
        self._run("REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", (key, self._end, len(line), position, self._added))
        self._end += len(line)
