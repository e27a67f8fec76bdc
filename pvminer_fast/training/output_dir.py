"""`output_dir`: one job at a time, and never a mixture of two different runs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from pvminer_fast.batching.steps import Examples
from pvminer_fast.config import Config
from pvminer_fast.config.schema import flatten
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import OTHER_OUTPUT_DIR, refuse_overwrite
from pvminer_fast.files.locks import lock_folder
from pvminer_fast.files.storage import abandon_all
from pvminer_fast.training import ranks
from pvminer_fast.training.checkpoints import complete_checkpoints, prune_checkpoints
from pvminer_fast.training.job_record import read_record, reference_state, write_record
from pvminer_fast.training.reference import example_key
from pvminer_fast.training.versions import versions

log = logging.getLogger(__name__)
_OURS = ("adapter", "adapters", "model", "checkpoints", "metrics.jsonl", "validation.jsonl")
# With the file's rows, these make the examples.
_EXAMPLE_KEYS = ("data.codebook", "data.system", "data.template", "data.max_tokens", "data.too_long", "pairs.kinds")
_IDS = 2  # goes up whenever a release turns the same rows into other ids
_OTHER_IDS = (
    "If you changed nothing, the cause is that an earlier release began this job. It gave other ids to rows with a "
    "`system` column, tools or reasoning, to answers that the chat template trims, and under SentencePiece or a "
    "template that opens a think block. Nothing in the folder has been touched: finish the job with that release, or "
    "train anew in another `output_dir`."
)


def _examples_digest(examples: Examples) -> str:
    return xxhash.xxh3_128_hexdigest("".join(map(example_key, examples)).encode())


def run_identity(config: Config, examples: Examples, fingerprint: str, resolved: Mapping[str, Any]) -> dict[str, Any]:
    """Everything that changes the trained weights by more than rounding. `resolved` replaces settings left open."""
    settings = dict(flatten(config.result_settings | {"lora": None}))
    return {"model": fingerprint, **settings, **resolved, "data.train": _examples_digest(examples)}


class OutputDir:
    def __init__(self, config: Config) -> None:
        self.config, self.path = config, config.output_dir
        self.checkpoints, self.adapters = self.path / "checkpoints", self.path / "adapters"
        self.result = self.path / ("adapter" if config.lora else "model")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:

            def lock() -> None:
                stack.enter_context(lock_folder(self.path))

            ranks.on_first(lock)
            yield

    def claim(self, identity: Mapping[str, Any], validation: Examples) -> Path | None:
        """Record this run, and return what it can go on from: its result, its last checkpoint or nothing."""
        earlier = read_record(self.path)
        inputs: list[str | Path] = [*self.config.data.inputs, self.config.model]
        for name in _OURS:
            refuse_overwrite(self.path / name, lambda _: bool(earlier), OTHER_OUTPUT_DIR, inputs)
        finished = [path for path in (self.path / "adapter", self.path / "model") if path.exists()]
        progress = [*complete_checkpoints(self.checkpoints), *finished]
        if begun := progress or any(self.adapters.glob("step-*")):
            self._refuse_changes(earlier, identity)
        for name in _OURS:  # what a killed job was writing or pruning
            abandon_all(self.path, name)
            abandon_all(self.path / name, "step-*")
        if not finished:
            prune_checkpoints(self.checkpoints, self.config.training.keep_checkpoints)
            validated_on = _examples_digest(validation)
            if earlier.get("validation", validated_on) != validated_on:
                self._set_validation_aside()
            contents = {"config": self.config.model_dump(mode="json"), "identity": identity, "validation": validated_on}
            reference = reference_state(earlier) if begun else "sound"
            write_record(self.path, contents | {"reference": reference, "ids": _IDS, "versions": versions()})
        return progress[-1] if progress else None

    def _refuse_changes(self, earlier: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        before, now = (dict(flatten(values)) for values in (earlier["config"], self.config.model_dump(mode="json")))
        causes = ", ".join(f"`{key}`" for key in _EXAMPLE_KEYS if before.get(key) != now[key])
        digests = {
            "model": "`model` has other contents",
            "data.train": f"the examples of `data.train` changed with {causes}"
            if causes
            else "`data.train` has other contents (its rows, or the codebook, template or tokenizer for them)",
        }
        was = earlier["identity"]
        keys = [*was, *(key for key in identity if key.startswith(("deepspeed.", "quantize")) and key not in was)]
        requantised = identity.get("quantize") != was.get("quantize")  # which changes the model's digest too
        changes = [
            digests.get(key, f"`{key}` was {was.get(key)}, not {identity.get(key)}")
            for key in keys
            if identity.get(key) != was.get(key) and not (key == "model" and requantised)
        ]
        if changes:
            by_us = not causes and changes == [digests["data.train"]] and earlier.get("ids") != _IDS
            remedy = _OTHER_IDS if by_us else "Undo that, or change `output_dir`."
            raise UserError(f"{self.path} holds a different run: {'; '.join(changes)}. {remedy}")

    def _set_validation_aside(self) -> None:
        """Validation data changes no weight, so it may change; but figures on two sets must not form one curve."""
        if (lines := self.path / "validation.jsonl").exists():
            names = (self.path / f"validation-earlier-{number}.jsonl" for number in count(1))
            aside = lines.rename(next(path for path in names if not path.exists()))
            log.warning("`data.validation` has changed. The figures on the earlier data are now in %s.", aside)
