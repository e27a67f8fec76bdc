"""A config whose data is in a program's memory. Ranks and stages read files, so the rows are lent to them in one."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from pvminer_fast.annotations.formats.rows import Unlabelled
from pvminer_fast.annotations.tables import Columns, read_rows
from pvminer_fast.config import Config
from pvminer_fast.config.loading import ConfigSource, load_config
from pvminer_fast.files.storage import make_folder


def _is_files(value: object) -> bool:
    several = isinstance(value, list | tuple) and bool(value) and all(isinstance(one, str | PathLike) for one in value)
    return several or isinstance(value, str | PathLike | None)


def _as_json(cell: object) -> object:
    return [] if cell is Unlabelled.UNCODED else str(cell)


@contextmanager
def config_with_files(source: ConfigSource, overrides: Sequence[str]) -> Iterator[Config]:
    """The files are private, lie in `output_dir` where every node can read them, and are deleted afterwards."""
    data = source.get("data") if isinstance(source, Mapping) else None
    if not isinstance(source, Mapping) or not isinstance(data, Mapping):
        yield load_config(source, overrides)
        return
    given = [name for name in ("train", "validation", "test") if not _is_files(data.get(name))]
    config = load_config({**source, "data": {**data, **dict.fromkeys(given, "given")}}, overrides)
    with ExitStack() as stack:
        paths = {}
        for name in given:
            make_folder(config.output_dir)
            file = stack.enter_context(
                tempfile.NamedTemporaryFile("w", dir=config.output_dir, prefix=f".given-{name}-", suffix=".jsonl")
            )
            left_out = (Unlabelled.SKIPPED, *[Unlabelled.UNCODED] * (config.data.uncoded == "skip"))
            rows = read_rows(data[name], Columns(config.data.columns, optional=True))
            kept = (row for row in rows if not any(row.cells.get("annotations") is state for state in left_out))
            file.writelines(json.dumps(row.cells, default=_as_json) + "\n" for row in kept)
            file.flush()
            paths[name] = Path(file.name)
        yield config.model_copy(update={"data": config.data.model_copy(update=paths)})
