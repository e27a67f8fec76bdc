"""The whole method, stage by stage. A stage's key digests the settings and the file contents that it depends on."""

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pvminer_fast.annotations import files
from pvminer_fast.annotations.examples import holds_pairs, prompter_for
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.outputs import write_rows, write_text
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.splits import split_messages
from pvminer_fast.annotations.tables import read_rows, resolve
from pvminer_fast.config import RESULT_KEYS, Config, ObjectiveConfig
from pvminer_fast.digests import digest, file_digest, model_digest
from pvminer_fast.errors import UserError
from pvminer_fast.pipeline.check import Findings, check
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.processes import predict_in_process, train_in_process
from pvminer_fast.pipeline.results import HELD_OUT, ModelScores, Results, data_name, predictions_name
from pvminer_fast.source import ModelSource
from pvminer_fast.storage import lock_output_dir

log = logging.getLogger(__name__)
OUTPUTS = (
    *map(data_name, ("train", *HELD_OUT)),
    *(predictions_name(model, split) for model in ("sft", "preference") for split in HELD_OUT),
    *("check.json", "sft", "confusions.json", "pairs.jsonl", "preference", "results.json", "model", "report.html"),
)


def run(config: Config) -> Results:
    """Run every stage that is not finished, and return the scores."""
    prompter = prompter_for(config)
    splits = _read_splits(config, prompter)
    data, folder = config.data, config.output_dir.absolute()
    inputs = [data.train, data.validation, data.test, data.codebook, data.template, config.model]
    with lock_output_dir(folder / ".run.lock"):
        ledger = Ledger(folder)
        ledger.check_outputs(OUTPUTS, (resolve(source) for source in inputs if source and "{" not in str(source)))
        paths = {}
        for name, messages in splits.items():
            rows = [message.as_row() for message in messages]
            paths[name] = ledger.stage(data_name(name), digest(rows), partial(write_rows, rows=rows))
        data = data.model_copy(update=paths | {"group_by": data.group_by and "group"})
        return _Stages(config.model_copy(update={"data": data}), prompter, ledger).run()


def _read_splits(config: Config, prompter: Prompter) -> dict[str, list[Message]]:
    splits = {}
    for name in ("train", *HELD_OUT):
        if path := getattr(config.data, name):
            if holds_pairs(next(read_rows(path))):
                raise UserError(f"{path} holds pairs, and `run` needs annotated messages. Use `pvminer-fast train`.")
            splits[name] = read_messages(path, prompter.codebook, group_by=config.data.group_by)
    if shares := {name: share for name, share in config.split if name not in splits}:
        splits |= split_messages(splits["train"], shares, config.seed)
    return splits


@dataclass
class _Stages:
    config: Config  # with `data` naming the run's own copies of the three splits
    prompter: Prompter
    ledger: Ledger

    def run(self) -> Results:
        config = self.config
        self._check()
        sft = {"objective": ObjectiveConfig(name="sft"), "training": config.sft_training}
        if not config.objective.uses_pairs:
            del sft["objective"]  # the config's own, which may have weights
        models = {"sft": self._train("sft", config.model_copy(update=sft))}
        self._predict("sft", models["sft"], "validation")
        if config.objective.uses_pairs:
            data = config.data.model_copy(update={"train": self._pairs()})
            preference = config.model_copy(update={"model": str(models["sft"]), "data": data})
            models["preference"] = self._train("preference", preference)
            self._predict("preference", models["preference"], "validation")
        for name, model in models.items():
            self._predict(name, model, "test")
        results = self._evaluate(list(models))
        self._export(models[results.exported])
        self._report(results)
        return results

    @cached_property
    def _prompt_key(self) -> str:
        settings = self.config.data.model_dump(include={"system", "max_tokens", "too_long"})
        return digest(self.prompter.codebook.model_dump_json(), self.prompter.source, settings)

    def _split(self, name: str) -> Path:
        return self.ledger.folder / data_name(name)

    def _predictions(self, model: str, split: str) -> Path:
        return self.ledger.folder / predictions_name(model, split)

    def _check(self) -> None:
        """Find now what would stop a later stage."""
        config = self.config
        data = [file_digest(self._split(name)) for name in ("train", *HELD_OUT)]
        key = digest(data, self._prompt_key, config.model, config.predict.max_new_tokens)
        path = self.ledger.stage(
            "check.json", key, lambda path: write_text(path, check(config).model_dump_json(indent=1))
        )
        for warning in Findings.model_validate_json(path.read_bytes()).warnings:
            log.warning("Warning: %s", warning)

    def _train(self, name: str, config: Config) -> Path:
        source = ModelSource.resolve(config.model)
        fields: dict[str, Any] = {
            "seed": True,
            "objective": True,
            "lora": True,
            "training": {*RESULT_KEYS, "precision"},
        }
        settings = config.model_dump(mode="json", include=fields)
        key = digest(
            settings,
            source.base_name,
            model_digest(source, self.ledger.weights),
            file_digest(config.data.train),
            self._prompt_key,
        )

        def work(folder: Path) -> None:
            train_in_process(config.model_copy(update={"output_dir": folder}))

        return self.ledger.stage(name, key, work, result="adapter" if config.lora else "model")

    def _predict(self, name: str, model: Path, split: str) -> None:
        settings = self.config.predict.model_dump(exclude={"batch_size"})
        key = digest(settings, self._digest_of(model), file_digest(self._split(split)), self._prompt_key)
        work = partial(predict_in_process, self.config, model, self._split(split))
        self.ledger.stage(predictions_name(name, split), key, work)

    def _pairs(self) -> Path:
        config, confusions = self.config, None
        if config.pairs.labels == "confusions":
            inputs = self._split("validation"), self._predictions("sft", "validation")
            key = digest([*map(file_digest, inputs)], self._prompt_key)
            work = partial(files.write_confusions, *inputs, self.prompter.codebook)
            confusions = self.ledger.stage("confusions.json", key, work)
        contents = [file_digest(path) for path in (self._split("train"), confusions) if path]
        settings: dict[str, Any] = {"kinds": sorted(config.pairs.kinds), "seed": config.seed}
        build = partial(files.write_pairs, self._split("train"), self.prompter, confusions=confusions, **settings)
        return self.ledger.stage("pairs.jsonl", digest(contents, settings, self._prompt_key), build)

    def _evaluate(self, names: list[str]) -> Results:
        config = self.config
        titles = {"sft": "SFT", "preference": f"SFT + {config.objective.name}"}

        def scores(name: str) -> ModelScores:
            found = {
                split: files.evaluate(
                    self._split(split),
                    self._predictions(name, split),
                    self.prompter.codebook,
                    baseline=None if name == "sft" else self._predictions("sft", split),
                    group_by=config.data.group_by,
                )
                for split in HELD_OUT
            }
            return ModelScores(title=titles[name], **found)

        def work(path: Path) -> None:
            write_text(path, Results(models={name: scores(name) for name in names}).model_dump_json(indent=1) + "\n")

        inputs = [*map(self._split, HELD_OUT), *(self._predictions(name, at) for name in names for at in HELD_OUT)]
        key = digest([*map(file_digest, inputs)], titles, self._prompt_key)
        return Results.load(self.ledger.stage("results.json", key, work))

    def _export(self, model: Path) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.training.export import export

            export(str(model), path)

        self.ledger.stage("model", self._digest_of(model), work)

    def _report(self, results: Results) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.pipeline.report import render_report

            write_text(path, render_report(self.ledger.folder, results, self.config, self.prompter.codebook))

        key = digest(self.ledger.keys(without="report.html"), self.config.report.examples)
        self.ledger.stage("report.html", key, work)

    def _digest_of(self, model: Path) -> str:
        return model_digest(ModelSource.resolve(str(model)), self.ledger.weights)
