"""Knowing a model by its contents. Stored caches, runs and predictions hold these digests, so they must not change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest, file_digest, remembered_digests
from pvminer_fast.models.peft_files import ADAPTER_WEIGHTS
from pvminer_fast.models.record import RECORD_FILE
from pvminer_fast.models.source import NAME_THE_BASE, ModelSource

_SMALL_FILES = ("config.json", "generation_config.json", "adapter_*", "tokenizer*", "chat_template*")


@dataclass(frozen=True)
class Identity:
    source: ModelSource
    shards: list[str]  # a digest of each of the base's weight files

    @classmethod
    def of(cls, source: ModelSource, read: Callable[[Sequence[Path]], list[str]] = remembered_digests) -> Self:
        """Refuses an adapter on other weights than it was trained on.

        The weights can be 140 GB, so a caller that has a quicker way to their digests gives it as `read`.
        """
        identity = cls(source, read(source.fetch_weights()))
        if source.adapter and source.record and source.record.base not in (None, identity.base):
            raise UserError(
                f"model: {source.adapter} was trained on other weights than those of {source.base_name}. "
                f"{NAME_THE_BASE} If they are the same weights saved anew, set `base` to null in its {RECORD_FILE}."
            )
        return identity

    @property
    def base(self) -> str:
        """Of the base's weights alone."""
        return digest(self.shards)

    @property
    def logprobs(self) -> str:
        """Of all that decides the log-probs of given ids: the weights, the architecture and the adapter."""
        source = self.source
        adapter = source.adapter.glob(ADAPTER_WEIGHTS) if source.adapter else ()
        digests = [file_digest(source.base / "config.json"), *self.shards, *map(file_digest, adapter)]
        digests += ["nf4"] * source.in_nf4
        scale = [(source.adapter_config or {}).get(key) for key in ("lora_alpha", "use_rslora")]
        return xxhash.xxh3_128_hexdigest(repr([list(enumerate(digests)), scale]).encode())

    @property
    def whole(self) -> str:
        """Of all that decides the reply to a given text: the tokenizer, template and stop tokens too."""
        digests = [*self.shards, *["nf4"] * self.source.in_nf4]
        for folder in filter(None, (self.source.base, self.source.adapter)):
            paths = sorted(path for name in _SMALL_FILES for path in folder.glob(name))
            digests += (file_digest(path) for path in paths if path.is_file())
        return digest(digests)
