"""The reference model's per-token log-probs, stored by content so that no second model is ever held."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from uuid import uuid4

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.files.storage import atomic, check_version

VERSION = 1
_MARK = "adapter_applied"  # files without it are an earlier release's; see `reference_audit`


def example_key(example: TokenizedExample) -> str:
    sequences = [example.prompt, *(answer.ids for answer in example.answers)]
    lengths = np.array([len(sequences), *map(len, sequences)])
    return xxhash.xxh3_128_hexdigest(np.concatenate([lengths, *sequences], dtype=np.int32).tobytes())


class ReferenceCache:
    """One model's log-probs in one precision: for each example's key, those of all its answers end to end."""

    def __init__(self, folder: Path, fingerprint: str, precision: str) -> None:
        self.folder = folder / f"{fingerprint}-{precision}"
        self.distrusted: set[Path] = set()

    def _files(self, keys: Sequence[str], *, marked: bool) -> Iterator[tuple[Path, dict[str, np.ndarray]]]:
        wanted = set(keys)
        for path in sorted({*self.folder.glob("*.safetensors")} - self.distrusted):
            try:
                with safe_open(path, "numpy") as file:
                    check_version(path, int(file.metadata()["version"]), VERSION)
                    if (_MARK in file.metadata()) == marked and (present := wanted.intersection(file.keys())):
                        yield path, {key: file.get_tensor(key) for key in present}
            except SafetensorError:  # cut short by a copy; its examples are scored again
                continue

    def unmarked(self, keys: Sequence[str]) -> dict[Path, dict[str, np.ndarray]]:
        """What each file of an earlier release holds of these keys."""
        return dict(self._files(keys, marked=False))

    def read(self, keys: Sequence[str]) -> dict[str, np.ndarray]:
        files = (*self._files(keys, marked=False), *self._files(keys, marked=True))
        return {key: values for _, found in files for key, values in found.items()}

    def write(self, logprobs: Mapping[str, np.ndarray]) -> None:
        with atomic(self.folder / f"{uuid4().hex}.safetensors") as partial:  # another job may be writing the same
            save_file(dict(logprobs), partial, {"version": str(VERSION), _MARK: "yes"})
