"""A user's own headers, under our names for them."""

from collections.abc import Mapping
from typing import Any

from pvminer_fast.annotations.formats.rows import Row, fold
from pvminer_fast.errors import UserError


class Columns:
    """`names` maps ours to theirs. A file that we wrote has our names already, and is left as it is.

    `key` is the column by which a sheet's header is known. Unless `optional`, a file must have each column by one name.
    """

    def __init__(self, names: Mapping[str, str] | None = None, key: str = "text", *, optional: bool = False) -> None:
        self.names, self._key, self._optional = dict(names or {}), fold(key), optional
        self._ours = {fold(theirs): ours for ours, theirs in self.names.items()}
        if len({*map(fold, self.names)}) < len(self.names) or len(self._ours) < len(self.names):
            raise UserError("data.columns or --column names a column twice. Give each once.")

    def theirs(self, ours: str) -> str | None:
        return next((theirs for name, theirs in self.names.items() if fold(name) == fold(ours)), None)

    def for_header(self, cell: Any) -> Any:
        if not isinstance(cell, str) or len(cell) > 500:
            return cell
        ours = self._ours.get(fold(cell), cell)
        return (
            cell
            if ours is cell and fold(cell) != self._key
            else " " * cell.startswith(" ") + ("text" if fold(ours) == self._key else ours)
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
