"""What a job knows of each message, kept on disk so that its memory does not grow with the input."""

import pickle
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import xxhash

from pvminer_fast.errors import UserError

_SETTINGS = "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA temp_store=MEMORY; PRAGMA cache_size=-16384; BEGIN"


@contextmanager
def scratch_beside(path: Path) -> Iterator[sqlite3.Connection]:
    """A private database that loses its name before it holds anything, so that not even a killed job leaves it."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".scratch-") as file:
            address = f"{Path(file.name).absolute().as_uri()}?nolock=1"  # some cluster file systems have no locks
            database = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        with closing(database):
            database.executescript(_SETTINGS)
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(f"{path.parent}: {error}. Make room there; the same command then continues.") from None


class Shelf[T]:
    """A dict in a table. A key is set once, and is known by its `repr`."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._run, self._name, self._size = database.execute, name, 0
        self._run(f"CREATE TABLE {name} (key BLOB UNIQUE, value BLOB)")

    def __len__(self) -> int:
        return self._size

    def __setitem__(self, key: object, value: T) -> None:
        self._run(f"INSERT INTO {self._name} VALUES (?, ?)", (_short(key), pickle.dumps(value)))
        self._size += 1

    def get(self, key: object, /) -> T | None:
        found = self._run(f"SELECT value FROM {self._name} WHERE key = ?", (_short(key),)).fetchone()
        return pickle.loads(found[0]) if found else None

    def values(self) -> Iterator[T]:
        """In the order in which they were set."""
        return (pickle.loads(value) for (value,) in self._run(f"SELECT value FROM {self._name} ORDER BY rowid"))


def _short(key: object) -> bytes:
    """A number stays in order, which keeps the index's writes on its last page."""
    return key.to_bytes(8) if isinstance(key, int) else xxhash.xxh3_128_digest(repr(key).encode())
