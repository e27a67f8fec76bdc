"""The stages that `run` and `compare` share. A stage's key digests the settings and files that it depends on."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pvminer_fast.annotations import files
from pvminer_fast.annotations.examples import prompter_for
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.outputs import write_rows
from pvminer_fast.annotations.predictions import Reply, read_replies
from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.splits import in_folds, split_messages
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.annotations.windows import is_document
from pvminer_fast.config import Config, ObjectiveConfig, PairsConfig, PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest, file_digest, remembered_digests
from pvminer_fast.files.locks import lock_folder
from pvminer_fast.files.memo import remembering
from pvminer_fast.files.writing import write_text
from pvminer_fast.models.identity import Identity
from pvminer_fast.models.peft_files import ADAPTER_CONFIG
from pvminer_fast.models.source import ModelSource, read_json
from pvminer_fast.models.support import check_supported
from pvminer_fast.pipeline.check import Findings, check
from pvminer_fast.pipeline.comparison import Trial
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.predicting import SharedModel
from pvminer_fast.pipeline.processes import prepare_process, train_in_process
from pvminer_fast.pipeline.results import HELD_OUT, data_name, predictions_name
from pvminer_fast.training.job_record import START_UP, needs_audit, seconds_of_job

log = logging.getLogger(__name__)
SPLITS = ("train", *HELD_OUT)
SHARED_OUTPUTS = (
    *map(data_name, SPLITS),
    *(predictions_name("sft", split) for split in HELD_OUT),
    *("check.json", "sft", "confusions.json", "pairs.jsonl"),
)

Splits = Mapping[str, list[Message]]


def read_splits(config: Config) -> Splits:
    """The three splits. One that the config does not name is held out from `data.train`."""
    return read_folds(config)[0]


def read_folds(config: Config) -> list[Splits]:
    """The splits once, or with `split.folds` once for each fold as the test set."""
    splits, prompter = {}, prompter_for(config)
    for name in filter(config.data.files, SPLITS):
        if (split := Split(config.data, name)).holds_pairs:
            path = config.data.named(name)
            raise UserError(f"{path} holds pairs, and this needs annotated messages. Use `pvminer-fast train`.")
        splits[name] = split.messages(prompter.codebook, prompter.context)
    directed = {name: {message.direction is not None for message in own} for name, own in splits.items()}
    if directed["train"] == {True} and {False} in directed.values() and prompter.varies_with_direction:
        lacking = next(name for name, seen in directed.items() if seen == {False})
        raise UserError(f"data.{lacking} has no TO_PAT_YN, which every prompt of data.train shows. Add the column.")
    if not (count := config.split.folds):
        return [_completed(splits, config)]
    folded = list(zip(splits["train"], in_folds(splits["train"], count, config.seed), strict=True))
    parts = (
        {name: [message for message, own in folded if (own == fold) == (name == "test")] for name in ("train", "test")}
        for fold in range(count)
    )
    return [_completed(splits | own, config) for own in parts]


def _completed(splits: dict[str, list[Message]], config: Config) -> Splits:
    shares = {name: share for name, share in config.split.shares.items() if name not in splits}
    return splits | split_messages(splits["train"], shares, config.seed) if shares else splits


@contextmanager
def open_ledger(config: Config, outputs: Iterable[str]) -> Iterator[Ledger]:
    """Hold `output_dir` against other runs, once sure that writing `outputs` there harms no file."""
    data, folder = config.data, config.output_dir.absolute()
    inputs = [*data.inputs, data.codebook, data.template, config.model]
    prepare_process(config)
    with lock_folder(folder), remembering():
        ledger = Ledger(folder)
        ledger.check_outputs(outputs, [resolve(source) for source in inputs if source and "{" not in str(source)])
        yield ledger


class Stages:
    """Starts by copying the splits into the ledger's folder. `config.data` then names the copies."""

    def __init__(self, config: Config, splits: Splits, ledger: Ledger) -> None:
        self.prompter, self.ledger, self.splits, paths = prompter_for(config), ledger, splits, {}
        for name, messages in splits.items():
            rows = [message.as_row() for message in messages]
            paths[name] = ledger.stage(data_name(name), digest(rows), partial(write_rows, rows=rows))
        data = config.data.model_copy(update=paths | {"group_by": config.data.group_by and "group", "documents": None})
        self.config = config.model_copy(update={"data": data})
        self._model = SharedModel(self.config)
        self._trials: dict[tuple[str, str], Trial] = {}

    def close(self) -> None:
        """Give back the memory of the model that predicted last."""
        self._model.close()

    @cached_property
    def prompt_key(self) -> str:
        settings = self.config.data.model_dump(include={"system", "max_tokens", "too_long"})
        window = self.prompter.window  # which changes nothing where no text is as long
        if any(is_document(message, window) for messages in self.splits.values() for message in messages):
            settings["window"] = window
        return digest(self.prompter.codebook.model_dump_json(), self.prompter.source, settings)

    def split(self, name: str) -> Path:
        return self.ledger.folder / data_name(name)

    def predictions(self, model: str, split: str) -> Path:
        return self.ledger.folder / predictions_name(model, split)

    @cached_property
    def _source(self) -> ModelSource:
        source = ModelSource.resolve(self.config.model, self.config.base_model)
        check_supported(source)
        return source

    def base_of(self, model: Path) -> str | None:
        """Of an adapter that a stage trained: the config's base, wherever that was then."""
        return self._source.base_name if (model / ADAPTER_CONFIG).exists() else None

    def digest_of(self, model: Path) -> str:
        return self._digest(ModelSource.resolve(str(model), self.base_of(model)))

    def _digest(self, source: ModelSource) -> str:
        return Identity.of(source, partial(remembered_digests, known=self.ledger.weights)).whole

    def check(self) -> None:
        """Find now what would stop a later stage."""
        config = self.config
        data = [file_digest(self.split(name)) for name in SPLITS]
        key = digest(data, self.prompt_key, config.model, config.predict.max_new_tokens)
        path = self.ledger.stage(
            "check.json", key, lambda path: write_text(path, check(config).model_dump_json(indent=1))
        )
        for warning in Findings.load(path).warnings:
            log.warning("Warning: %s", warning)

    def train_sft(self, config: Config) -> Path:
        """An `sft` objective in the config is kept, as it may have weights."""
        objective = config.objective if config.objective.name == "sft" else ObjectiveConfig(name="sft")
        return self._train("sft", config.model_copy(update={"objective": objective, "training": config.sft_training}))

    def train_further(self, name: str, config: Config, model: Path, pairs: str = "pairs.jsonl") -> Path:
        """On the file of pairs with that name, or on the training messages if the objective draws its own answers."""
        train = self.split("train") if config.objective.uses_samples else self._pairs(config.pairs, pairs)
        data = config.data.model_copy(update={"train": train})
        return self._train(
            name, config.model_copy(update={"model": str(model), "base_model": self.base_of(model), "data": data})
        )

    def _train(self, name: str, config: Config) -> Path:
        source = ModelSource.resolve(config.model, config.base_model)
        inputs = self._digest(source), file_digest(*config.data.files("train")), self.prompt_key
        # A base is known by its contents. Version 1 of the ledger also has keys with the name that it had then.
        saved = self.ledger.folder / name / "adapter" / ADAPTER_CONFIG
        names = ["", source.base_name, *([read_json(saved).get("base_model_name_or_path")] if saved.exists() else [])]
        keys = [digest(config.result_settings, base_name, *inputs) for base_name in names]
        key = next((key for key in keys if self.ledger.knows(name, key)), keys[0])

        def work(folder: Path) -> None:
            self.close()
            with self.ledger.watch.part(START_UP), seconds_of_job(folder, self.ledger.watch.credit):
                train_in_process(config.model_copy(update={"output_dir": folder}))

        result = self.ledger.stage(name, key, work, result="adapter" if config.lora else "model")
        cache = config.training.reference_cache
        shared = cache is not None and not cache.is_relative_to(self.ledger.folder)
        if source.adapter and config.objective.uses_reference and needs_audit(result.parent, shared):
            work(result.parent)  # which checks the reference that an earlier release gave it
        return result

    def prediction_key(self, model: Path, split: str, decoding: PredictConfig | None = None) -> str:
        settings = (decoding or self.config.predict.greedy).result_settings
        return digest(settings, self.digest_of(model), file_digest(self.split(split)), self.prompt_key)

    def predict(self, name: str, model: Path, split: str, decoding: PredictConfig | None = None) -> Path:
        """Greedily, unless `decoding` has samples."""
        decoding = decoding or self.config.predict.greedy

        def work(output: Path) -> None:
            self._model.predict(model, self.base_of(model), self.split(split), output, self.ledger.watch, decoding)

        return self.ledger.stage(predictions_name(name, split), self.prediction_key(model, split, decoding), work)

    def replies(self, split: str, predictions: Path) -> list[Reply]:
        return read_replies(predictions, self.splits[split], same_file=True)

    def trial(self, split: str, predictions: Path) -> Trial:
        """Equal predictions are scored once."""
        key, messages = (split, file_digest(predictions)), self.splits[split]
        if key not in self._trials:
            self._trials[key] = Trial.of(messages, self.replies(split, predictions), self.prompter.codebook)
        return self._trials[key]

    def _pairs(self, pairs: PairsConfig, name: str) -> Path:
        """From the training messages, and the SFT model's predictions on validation."""
        confusions = None
        if pairs.labels == "confusions":
            inputs = self.split("validation"), self.predictions("sft", "validation")
            key = digest([*map(file_digest, inputs)], self.prompt_key)
            work = partial(files.write_confusions, *inputs, self.prompter.codebook)
            confusions = self.ledger.stage("confusions.json", key, work)
        contents = [file_digest(path) for path in (self.split("train"), confusions) if path]
        settings: dict[str, Any] = {"kinds": sorted(pairs.kinds), "seed": self.config.seed}
        build = partial(files.write_pairs, self.split("train"), self.prompter, confusions=confusions, **settings)
        return self.ledger.stage(name, digest(contents, settings, self.prompt_key), build)
