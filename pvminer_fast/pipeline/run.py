"""The whole method, stage by stage, ending with the model that did best on validation."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pvminer_fast.annotations.scores import Evaluation
from pvminer_fast.config import Config
from pvminer_fast.files.digests import digest, file_digest
from pvminer_fast.files.storage import remove
from pvminer_fast.files.writing import write_bytes, write_text
from pvminer_fast.pipeline.results import HELD_OUT, ModelScores, Results, merit, predictions_name
from pvminer_fast.pipeline.stages import SHARED_OUTPUTS, Stages, open_ledger, read_splits

log = logging.getLogger(__name__)
OUTPUTS = (
    *SHARED_OUTPUTS,
    *(predictions_name("preference", split) for split in HELD_OUT),
    *("preference", "results.json", "model", "report.html"),
)


class _Choice(NamedTuple):
    model: Path
    candidates: dict[str, float]  # the merit of each saved adapter, where there were several


def run(config: Config) -> Results:
    """Run every stage that is not finished, and return the scores."""
    splits = read_splits(config)
    with open_ledger(config, OUTPUTS) as ledger, closing(_Run(config, splits, ledger)) as stages:
        return stages.run()


class _Run(Stages):
    def run(self) -> Results:
        config = self.config
        self.check()
        chosen = {"sft": self._choose("sft", self.train_sft(config))}
        if config.objective.uses_pairs:
            trained = self.train_further("preference", config, chosen["sft"].model, self.pairs(config.pairs))
            chosen["preference"] = self._choose("preference", trained)
        for name, choice in reversed(chosen.items()):  # the last model is loaded still
            self.predict(name, choice.model, "test")
        self.close()
        results = self._evaluate(chosen)
        self._export(chosen[results.exported].model)
        self._report(results)
        return results

    def _choose(self, name: str, last: Path) -> _Choice:
        """The saved adapter that does best on validation, the later on a tie. Its predictions go under `name`."""
        earlier = sorted(last.parent.glob("adapters/step-*"), reverse=True)
        if not earlier:
            self.predict(name, last, "validation")
            return _Choice(last, {})
        predictions = {model: self.predict(f"{name}-{model.name}", model, "validation") for model in (last, *earlier)}
        merits = {model: merit(self.trial("validation", path).evaluation) for model, path in predictions.items()}
        best = max(merits, key=merits.__getitem__)
        self.ledger.stage(
            predictions_name(name, "validation"),
            self.prediction_key(best, "validation"),
            lambda path: write_bytes(path, [predictions[best].read_bytes()]),
        )
        return _Choice(best, {str(model.relative_to(self.ledger.folder)): value for model, value in merits.items()})

    def _score(self, name: str, split: str) -> Evaluation:
        ours, baseline = (self.trial(split, self.predictions(one, split)) for one in (name, "sft"))
        return ours.evaluation if name == "sft" else ours.against(baseline)

    def _standard_error(self) -> float:
        """Of the difference in merit between the two models, over resamples of the validation messages."""
        paths = (self.predictions(name, "validation") for name in ("preference", "sft"))
        ours, theirs = (self.trial("validation", path).resampled for path in paths)
        return float(np.nanmean(ours - theirs, axis=1).std())

    def _evaluate(self, chosen: dict[str, _Choice]) -> Results:
        titles = {"sft": "SFT", "preference": f"SFT + {self.config.objective.name}"}

        def scores(name: str) -> ModelScores:
            found = {at: self._score(name, at) for at in HELD_OUT}
            return ModelScores(title=titles[name], candidates=chosen[name].candidates, **found)

        margin = self._standard_error() if "preference" in chosen else 0.0
        results = Results(models={name: scores(name) for name in chosen}, margin=margin)
        inputs = [*map(self.split, HELD_OUT), *(self.predictions(name, at) for name in chosen for at in HELD_OUT)]
        candidates = [choice.candidates for choice in chosen.values() if choice.candidates]
        key = digest([*map(file_digest, inputs)], titles, self.prompt_key, *candidates)
        path = self.ledger.stage("results.json", key, partial(write_text, text=results.as_json()))
        if Results.load(path) != results:  # the key covers the inputs, and not the rules of scoring
            log.info("results.json: scored again, as this version scores the same predictions differently")
            remove(self.ledger.folder / "report.html")
            write_text(path, results.as_json())
        return results

    def _export(self, model: Path) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.training.export import export

            export(str(model), path, base=self.base_of(model))

        self.ledger.stage("model", self.digest_of(model), work)

    def _report(self, results: Results) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.pipeline.report import render_report

            write_text(path, render_report(self.ledger.folder, results, self.config, self.prompter.codebook))

        key = digest(self.ledger.keys(without="report.html"), self.config.report.examples)
        self.ledger.stage("report.html", key, work)
