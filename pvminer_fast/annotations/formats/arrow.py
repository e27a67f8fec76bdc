"""Rows from Parquet and from folders saved by `datasets`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.formats import limits
from pvminer_fast.annotations.formats.headers import column_names
from pvminer_fast.annotations.formats.limits import refusing_damage
from pvminer_fast.annotations.formats.rows import Records
from pvminer_fast.errors import UserError


def parquet_records(path: Path) -> Records:
    import pyarrow.parquet

    with refusing_damage(path, "Parquet. Write it again"):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        column_names(path, file.schema_arrow.names)
        if file.metadata.num_rows > limits.MAX_ROWS:
            raise limits.too_many_rows(path)
        # Repeated values are stored once, so the file's own figures are only a floor. Measure before keeping anything.
        rows = size = 0
        for batch in _batches(path, file):
            rows, size = rows + len(batch), size + batch.nbytes
            if size > limits.MAX_FILE_BYTES:
                raise UserError(
                    f"{path}, row {rows}: unpacks to more than {limits.MAX_FILE_BYTES >> 30} GiB. Split the file."
                )
        yield from enumerate((row for batch in _batches(path, file) for row in batch.to_pylist()), 1)


def _batches(path: Path, file: Any) -> Iterator[Any]:
    """A Parquet file's rows, as many at once as stay small even if each repeats its group's largest value."""
    first = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)  # its `column` aborts the process on some damaged files
        if group.total_byte_size > limits.MAX_ROW_BYTES * max(1, group.num_rows):
            raise limits.row_too_long(path, first)
        at_once = max(4, min(1024, (128 << 20) // (group.total_byte_size + 1)))
        for batch in file.iter_batches(at_once, [index], use_threads=False):
            if batch.nbytes > limits.MAX_ROW_BYTES * len(batch):
                raise limits.row_too_long(path, first)
            yield batch
            first += len(batch)


def dataset_records(path: Path) -> Records:
    import datasets

    with refusing_damage(path, "a folder saved by `datasets`. Name a file in it, or save it again"):
        saved = datasets.load_from_disk(str(path))
        if isinstance(saved, datasets.DatasetDict):
            if len(saved) > 1:
                raise UserError(f"{path} holds several splits. Name one, such as {path / next(iter(saved))}.")
            (saved,) = saved.values()
        yield from enumerate(saved.with_format(None), 1)
