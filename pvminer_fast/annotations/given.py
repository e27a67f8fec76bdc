"""A config whose data is in a program's memory. Ranks and stages read files, so the rows are lent to them in one."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from pvminer_fast.annotations.tables import read_rows
from pvminer_fast.config import Config
from pvminer_fast.config.loading import ConfigSource, load_config
from pvminer_fast.files.storage import make_folder


@contextmanager
def config_with_files(source: ConfigSource, overrides: Sequence[str]) -> Iterator[Config]:
    """The files are private, lie in `output_dir` where every node can read them, and are deleted afterwards."""
    data = source.get("data") if isinstance(source, Mapping) else None
    if not isinstance(source, Mapping) or not isinstance(data, Mapping):
        yield load_config(source, overrides)
        return
    given = [name for name in ("train", "validation", "test") if not isinstance(data.get(name), str | PathLike | None)]
    config = load_config({**source, "data": {**data, **dict.fromkeys(given, "given")}}, overrides)
    with ExitStack() as stack:
        paths = {}
        for name in given:
            make_folder(config.output_dir)
            file = stack.enter_context(
                tempfile.NamedTemporaryFile("w", dir=config.output_dir, prefix=f".given-{name}-", suffix=".jsonl")
            )
            file.writelines(json.dumps(row.cells, default=str) + "\n" for row in read_rows(data[name]))
            file.flush()
            paths[name] = Path(file.name)
        yield config.model_copy(update={"data": config.data.model_copy(update=paths)})
