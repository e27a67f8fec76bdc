"""The whole method, stage by stage, ending with the model that did best on validation."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pvminer_fast.config import Config
from pvminer_fast.config.pipeline import VoteRule
from pvminer_fast.files.digests import digest
from pvminer_fast.files.storage import remove
from pvminer_fast.files.writing import write_bytes, write_text
from pvminer_fast.pipeline.choice import best, margin, winner
from pvminer_fast.pipeline.comparison import Trial
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.overview import Tested, overview
from pvminer_fast.pipeline.predicting import DECODING, FIRST_REPLY
from pvminer_fast.pipeline.results import HELD_OUT, ModelScores, Results, VoteScores, later_stage, predictions_name
from pvminer_fast.pipeline.stages import SHARED_OUTPUTS, Splits, Stages, open_ledger, read_folds
from pvminer_fast.pipeline.voting import choose_vote, voted

log = logging.getLogger(__name__)


class _Choice(NamedTuple):
    model: Path
    candidates: dict[str, float]  # the merit of each saved adapter, where there were several
    used: str | None = None


def outputs(config: Config) -> list[str]:
    later = [name] if (name := later_stage(config.objective)) else []
    models = [*later, *(map(voted, ("sft", *later)) if config.predict.samples else ())]
    predictions = (predictions_name(model, split) for model in models for split in HELD_OUT)
    return [*SHARED_OUTPUTS, *later, *predictions, "results.json", "model", "report.html"]


def run(config: Config) -> Results:
    """Run every stage that is not finished, and return the scores."""
    first, *others = read_folds(config)
    with open_ledger(config, outputs(config)) as ledger:
        config = config.model_copy(update={"objective": config.objective.unless_chosen(ledger.defaults)})
        folds = [_run_fold(config, number, splits, ledger) for number, splits in enumerate(others, 2)]
        with closing(_Run(config, first, ledger)) as stages:
            return stages.run(folds)


def _run_fold(config: Config, number: int, splits: Splits, ledger: Ledger) -> Tested:
    """The first fold is the run itself. Each other one has a folder, and stops before the vote and the export."""
    log.info("Fold %d of %d", number, config.split.folds)
    config = config.model_copy(update={"output_dir": ledger.folder / f"fold-{number}"})
    with open_ledger(config, outputs(config)) as own, closing(_Run(config, splits, own)) as stages:
        own.weights = ledger.weights = ledger.weights | own.weights
        tested = stages.tested(stages.train_and_score()[1])
    ledger.restart_watch()  # the fold's own ledger has its seconds
    return tested


class _Run(Stages):
    def train_and_score(self) -> tuple[dict[str, _Choice], Results]:
        config = self.config
        self.check()
        chosen = {"sft": self._choose("sft", self.train_sft(config), winner)}
        if later := later_stage(config.objective):  # its best adapter must then clearly beat SFT
            chosen[later] = self._choose(later, self.train_further(later, config, chosen["sft"].model), best)
        for name, choice in reversed(chosen.items()):  # the last model is loaded still
            self.predict(name, choice.model, "test")
        return chosen, self._evaluate(chosen)

    def tested(self, results: Results) -> Tested:
        replies = self.replies("test", self.predictions(results.exported, "test"))
        return Tested(self.splits["train"], self.splits["test"], replies)

    def run(self, folds: list[Tested]) -> Results:
        config, (chosen, results) = self.config, self.train_and_score()
        everything = [message for messages in self.splits.values() for message in messages]
        results.overview = overview([self.tested(results), *folds], everything, self.prompter.codebook)
        model = chosen[results.exported].model
        if samples := config.predict.samples:
            results.vote = self._vote(results.exported, model, samples)
        self.close()
        self._publish(results)
        self._export(model, results.vote.rule if results.vote else None)
        self._report(results)
        return results

    def _choose(self, name: str, last: Path, pick: Callable[[list[Trial]], int]) -> _Choice:
        """One of the saved adapters, which `pick` sees the latest first. Its predictions go under `name`."""
        models = [last, *sorted(last.parent.glob("adapters/step-*"), reverse=True)]
        if len(models) == 1:
            self.predict(name, last, "validation")
            return _Choice(last, {})
        predictions = [self.predict(f"{name}-{model.name}", model, "validation") for model in models]
        trials = [self.trial("validation", path) for path in predictions]
        at, names = pick(trials), [str(model.relative_to(self.ledger.folder)) for model in models]
        self.ledger.stage(
            predictions_name(name, "validation"),
            self.prediction_key(models[at], "validation"),
            lambda path: write_bytes(path, [predictions[at].read_bytes()]),
        )
        merits = {own: trial.merit for own, trial in zip(names, trials, strict=True)}
        return _Choice(models[at], merits, None if at == best(trials) else names[at])

    def _trial_of(self, name: str, split: str) -> Trial:
        return self.trial(split, self.predictions(name, split))

    def _evaluate(self, chosen: dict[str, _Choice]) -> Results:
        results = Results(models={})
        for name, (_, candidates, used) in chosen.items():
            ours, sft = ({split: self._trial_of(one, split) for split in HELD_OUT} for one in (name, "sft"))
            if name == "sft":
                title, scores = "SFT", {split: trial.evaluation for split, trial in ours.items()}
            else:
                title, scores = f"SFT + {self.config.objective.title}", {at: ours[at].against(sft[at]) for at in ours}
                results.margin = margin(ours["validation"], sft["validation"], len(candidates) or 1)
            results.models[name] = ModelScores(title=title, candidates=candidates, used=used, **scores)
        return results

    def _vote(self, name: str, model: Path, samples: int) -> VoteScores:
        def seconds(of: str) -> float | None:
            parts = self.ledger.seconds.get(predictions_name(of, "test"), {})
            return parts.get(FIRST_REPLY, 0) + parts.get(DECODING, 0) or None

        rule, merits, trials = choose_vote(self, name, model, HELD_OUT)
        validation, test = (trials[split].against(self._trial_of(name, split)) for split in HELD_OUT)
        return VoteScores(
            samples=samples,
            temperature=self.config.predict.temperature,
            validation=validation,
            test=test,
            rule=rule,
            candidates={str(one): merit for one, merit in merits.items()},
            seconds=seconds(voted(name)),
            greedy_seconds=seconds(name),
        )

    def _publish(self, results: Results) -> None:
        text = results.as_json()
        path = self.ledger.stage("results.json", digest(text), partial(write_text, text=text))
        if path.read_text(encoding="utf-8") != text:  # it was edited
            remove(self.ledger.folder / "report.html")
            write_text(path, text)

    def _export(self, model: Path, rule: VoteRule | None) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.training.export import export

            export(str(model), path, base=self.base_of(model), vote=rule)

        self.ledger.stage("model", digest(self.digest_of(model), rule) if rule else self.digest_of(model), work)

    def _report(self, results: Results) -> None:
        def work(path: Path) -> None:
            from pvminer_fast.pipeline.report import render_report

            write_text(path, render_report(self.ledger.folder, results, self.config, self.prompter.codebook))

        key = digest(self.ledger.keys(without="report.html"), self.config.report.examples)
        self.ledger.stage("report.html", key, work)
