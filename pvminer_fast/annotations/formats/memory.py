"""Rows that a program holds. pandas and `datasets` are known by their methods, so that neither is imported."""

from collections.abc import Iterable, Mapping, Set
from io import IOBase
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats.headers import KEY_COLUMNS, column_names
from pvminer_fast.annotations.formats.rows import Records, fold
from pvminer_fast.errors import UserError

GIVEN = Path("the given data")  # stands where an error would name the file


def memory_records(data: Any) -> Records:
    # Looping over these gives keys, bytes, lines or no fixed order, and any of them could pass for texts.
    if not isinstance(data, Iterable) or isinstance(data, Mapping | Set | bytes | IOBase):
        remedy = "Give a path, a list of texts or of rows, a DataFrame or one split of a Dataset"
        raise UserError(f"{GIVEN} is of type {type(data).__name__}. {remedy}.")
    if hasattr(data, "iloc"):
        data = _pandas_rows(data)
    elif hasattr(data, "with_format"):
        data = data.with_format(None)
    for number, item in enumerate(data, 1):
        yield number, _as_row(item, "text")


def _pandas_rows(data: Any) -> Iterable[Any]:
    """The rows of a DataFrame or a Series, with a named index as a column."""
    if data.ndim == 2:
        column_names(GIVEN, map(str, data.columns))
        rows = [dict(zip(data.columns, cells, strict=True)) for cells in data.itertuples(index=False, name=None)]
    else:
        column = data.name if fold(str(data.name)) in KEY_COLUMNS else "text"
        rows = [_as_row(item, column) for item in data]
    index = {name: list(data.index.get_level_values(name)) for name in data.index.names if name is not None}
    for at, row in enumerate(rows):
        yield {name: values[at] for name, values in index.items()} | row if isinstance(row, dict) else row


def _as_row(item: Any, column: str) -> Any:
    item = _plain(item)
    return {column: item} if isinstance(item, str | int | float | None) else item


def _plain(value: Any) -> Any:
    """The value as JSON would hold it: arrays are lists, and each way of marking a missing value is None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    return None if missing else value
