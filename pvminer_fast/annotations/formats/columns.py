"""A user's own headers, under our names for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.rows import Row, fold
from pvminer_fast.errors import UserError


class Columns:
    """`names` maps ours to theirs. A file that we wrote has our names already, and is left as it is.

    `key` is the column by which a sheet's header is known. Unless `optional`, a file must have each column by one name.
    """

    def __init__(self, names: Mapping[str, str] | None = None, key: str = "text", *, optional: bool = False) -> None:
        self.names, self._key, self._optional = dict(names or {}), key, optional
        self._ours = {fold(theirs): ours for ours, theirs in self.names.items()}
        if len({*map(fold, self.names)}) < len(self.names) or len(self._ours) < len(self.names):
            raise UserError("data.columns or --column names a column twice. Give each once.")

    def theirs(self, ours: str) -> str | None:
        return next((theirs for name, theirs in self.names.items() if fold(name) == fold(ours)), None)

    def for_header(self, cell: Any) -> Any:
        """Our name for the cell if it is a header of the user's own, and `text` for the key."""
        if not isinstance(cell, str) or len(cell) > 500:
            return cell
        ours = self._ours.get(fold(cell), cell)
        if fold(ours) == fold(self._key):
            ours = "text"
        return cell if ours is cell else " " * cell.startswith(" ") + ours

    def no_header(self, path: Path) -> UserError:
        if (key := self.theirs(self._key) or self._key) != "text":
            return UserError(f"{path} has no header with a `{key}` column. Check how the header is spelt.")
        return UserError(
            f"{path} has no header with a `text`, `query`, `prompt` or `output` column. Name the columns, or map your "
            "own with `data.columns` or --column. A sheet of coded segments needs `data.documents`."
        )

    def applied(self, row: Row, *, first: bool) -> Row:
        """A column that had one of our names already makes way, as `name (original)`."""
        if not self.names or "format_version" in row:
            return row
        for ours, theirs in self.names.items() if first and not self._optional else ():
            if ours not in row and theirs not in row:
                raise row.error(f"there is no column `{theirs}`, which data.columns or --column gives for `{ours}`.")
        taken = {fold(ours) for theirs, ours in self._ours.items() if theirs in row.cells}
        headers = (
            self._ours.get(name) or (f"{header} (original)" if name in taken else header)
            for name, header in zip(row.cells, row.headers, strict=True)
        )
        return row.inner(dict(zip(headers, row.cells.values(), strict=True)), "a row")
