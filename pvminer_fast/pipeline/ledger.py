"""Which stages of a run are finished, and from what. A stage is redone only when its key changes."""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pvminer_fast.annotations.tables import FORMAT_VERSION
from pvminer_fast.config.pipeline import RUN_DEFAULTS
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import OTHER_OUTPUT_DIR, refuse_overwrite
from pvminer_fast.files.stopwatch import Stopwatch, add_seconds
from pvminer_fast.files.storage import check_version, make_folder, remove
from pvminer_fast.files.writing import write_text

log = logging.getLogger(__name__)
LEDGER_FILE, EARLIER = "run.json", "earlier"
BETWEEN, REST = "between stages", "rest"


class Ledger:
    """`run.json`: for each stage's output, the key that it started with, whether it is finished, and its seconds."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / LEDGER_FILE
        self._stages: dict[str, tuple[str, bool]] = {}
        self.weights: dict[str, str] = {}  # digests of weight files, so that a finished run need not read them again
        self.seconds: dict[str, dict[str, float]] = {}  # by output, then by part
        self.defaults = RUN_DEFAULTS  # a folder keeps those that it began with, so that an upgrade retrains nothing
        self.watch = Stopwatch(REST)  # of the stage that is running, or of the time since the last
        if self._path.exists():
            try:
                stored = json.loads(self._path.read_bytes())
                check_version(self._path, stored["format_version"], FORMAT_VERSION)
                self._stages = {name: (key, finished) for name, (key, finished) in stored["stages"].items()}
                self.weights = stored.get("weights", {})
                self.defaults = dict(stored.get("defaults", {}))
                self.seconds = {name: dict(parts) for name, parts in stored.get("seconds", {}).items()}
            except (ValueError, LookupError, TypeError, AttributeError):
                raise UserError(
                    f"{self._path} was not written by `run` or `compare`. Choose another `output_dir`."
                ) from None

    def check_outputs(self, names: Iterable[str], inputs: list[Path]) -> None:
        """Refuse to start where a stage would replace an input, or a file that no run wrote."""
        ours = {self.folder / name for name in self._stages}
        for name in names:
            refuse_overwrite(self.folder / name, ours.__contains__, OTHER_OUTPUT_DIR, inputs)

    def stage(self, name: str, key: str, work: Callable[[Path], object], result: str = "") -> Path:
        """Have `work` write the output `name`, unless it is finished under this key. Return its path.

        A stage with a `result` is training, and its output a folder that ends up holding that result. Under a new key
        the folder is set aside in `earlier/`, and it comes back if its key does.
        """
        path, (old_key, finished) = self.folder / name, self._stages.get(name, ("", False))
        if finished and old_key == key and (path / result).exists():
            log.info("%s: up to date", name)
            return path / result
        log.info("%s: %s", name, {"": "starting", key: "continuing"}.get(old_key, "redoing after a change"))
        self._count(BETWEEN)
        if result and old_key != key and path.exists():
            remove(self._aside(name, old_key))
            make_folder(self.folder / EARLIER)
            self._move(path, self._aside(name, old_key))
        if old_key != key:
            self.seconds.pop(name, None)
        self._record(name, key, finished=False)
        if result and not path.exists() and self._aside(name, key).exists():
            self._move(self._aside(name, key), path)
        if not result or not (path / result).exists():
            make_folder(path.parent)
            try:
                work(path)
            except BaseException:
                self._count(name)
                with suppress(OSError):  # a full disk must not hide the first error
                    self._record(name, key, finished=False)
                raise
            self._count(name)
        self._record(name, key, finished=True)
        return path / result

    def restart_watch(self) -> None:
        self.watch = Stopwatch(REST)

    def knows(self, name: str, key: str) -> bool:
        """Whether the stage was started under this key, last or before."""
        return self._stages.get(name, ("",))[0] == key or self._aside(name, key).exists()

    def keys(self, without: str = "") -> dict[str, str]:
        return {name: key for name, (key, _) in self._stages.items() if name != without}

    def _aside(self, name: str, key: str) -> Path:
        return self.folder / EARLIER / f"{name}-{key[:12]}"

    def _move(self, source: Path, target: Path) -> None:
        source.rename(target)
        old, new = (str(path.relative_to(self.folder)) for path in (source, target))
        if old in self.seconds:
            self.seconds[new] = self.seconds.pop(old)

    def _count(self, name: str) -> None:
        add_seconds(self.seconds.setdefault(name, {}), self.watch.read())
        self.restart_watch()

    def _record(self, name: str, key: str, *, finished: bool) -> None:
        self._stages[name] = key, finished
        record = {
            "format_version": FORMAT_VERSION,
            "stages": self._stages,
            "weights": self.weights,
            "seconds": self.seconds,
            "defaults": self.defaults,
        }
        write_text(self._path, json.dumps(record, indent=1) + "\n")
