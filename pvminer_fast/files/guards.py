"""The one guard against writing over a file that is not ours to replace."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from pvminer_fast.errors import UserError
from pvminer_fast.files.writing import write_bytes

OTHER_OUTPUT_DIR = "Move it, or choose another `output_dir`."


def refuse_overwrite(
    path: Path, is_ours: Callable[[Path], bool], remedy: str, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Refuse `path` if it is or holds one of `inputs`, or exists and is no earlier result of the same command."""
    if not path.exists():
        return
    for source in (Path(source) for source in inputs if source and Path(source).exists()):
        if source.samefile(path) or source.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{path} is also an input, and this command writes there. {remedy}")
    if not is_ours(path):
        raise UserError(f"{path} exists, and this command did not write it. {remedy}")


def write_new(files: Mapping[Path, bytes], remedy: str) -> None:
    """Write all of the files, or none if one is there already with other contents."""
    for path in files:
        refuse_overwrite(path, lambda path: path.is_file() and path.read_bytes() == files[path], remedy)
    for path, contents in files.items():
        write_bytes(path, [contents])
