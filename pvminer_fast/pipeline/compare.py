"""Objectives, ablations and seeds side by side. A seed's arms share its SFT model, pairs and reference cache."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from pvminer_fast.config import Config, ObjectiveConfig, PairsConfig, TrainingConfig
from pvminer_fast.config.arms import BASELINE, Arm
from pvminer_fast.config.schema import Section, merge, validate
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest
from pvminer_fast.files.writing import write_text
from pvminer_fast.pipeline.comparison import Comparison, Trial
from pvminer_fast.pipeline.comparison_views import as_markdown, as_svg
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.phrases import percent
from pvminer_fast.pipeline.results import HELD_OUT, predictions_name
from pvminer_fast.pipeline.stages import SHARED_OUTPUTS, Stages, open_ledger, read_splits
from pvminer_fast.pipeline.voting import choose_vote, voted

log = logging.getLogger(__name__)
OUTPUTS = {
    "comparison.json": Comparison.as_json,
    "comparison.md": as_markdown,
    "comparison.svg": as_svg,
}


def compare(config: Config) -> Comparison:
    """Train and score whatever is not finished. The tables and the plot are rewritten after each seed."""
    if config.split.folds:
        raise UserError("`split.folds` is for `run`. Leave it out, and give `compare.seeds` for several trainings.")
    arms = {name: arm_settings(config, name, arm) for name, arm in config.compare.arms.items()}
    splits = read_splits(config)  # under `seed`, so that every seed is scored on the same messages
    trials: dict[int, dict[str, dict[str, Trial]]] = {}
    with open_ledger(config, OUTPUTS) as ledger:
        for seed in config.compare.seeds or [config.seed]:
            log.info("Seed %d", seed)
            seeded = config.model_copy(update={"seed": seed, "output_dir": ledger.folder / f"seed-{seed}"})
            with open_ledger(seeded, _seed_outputs(arms)) as own:
                own.weights = ledger.weights = ledger.weights | own.weights
                with closing(Stages(seeded, splits, own)) as stages:
                    trials[seed] = _run_seed(stages, arms)
            ledger.restart_watch()  # the seed's own ledger has its seconds
            comparison = Comparison.of(trials)
            _publish(comparison, ledger)
    return comparison


def arm_settings(config: Config, name: str, arm: Arm) -> dict[str, object]:
    """The config's sections with the arm's changes. Another objective than the config's starts from its defaults."""
    same_objective = arm.objective.get("name", config.objective.name) == config.objective.name
    sections: dict[str, tuple[type[Section], dict[str, object]]] = {
        "objective": (ObjectiveConfig, config.objective.model_dump() if same_objective else {}),
        "pairs": (PairsConfig, config.pairs.model_dump()),
        "training": (TrainingConfig, config.training.model_dump()),
    }
    return {
        key: validate(kind, merge(values, getattr(arm, key)), f"compare.arms.{name}.{key}")
        for key, (kind, values) in sections.items()
    }


def _seed_outputs(arms: Iterable[str]) -> list[str]:
    trained = [f"arm-{name}" for name in arms]
    models = [*trained, *map(voted, (BASELINE, *trained))]
    predictions = (predictions_name(model, split) for model in models for split in HELD_OUT)
    return [*SHARED_OUTPUTS, *trained, *(f"pairs-{name}.jsonl" for name in arms), *predictions]


def _run_seed(stages: Stages, arms: Mapping[str, Mapping[str, object]]) -> dict[str, dict[str, Trial]]:
    """Each arm's trial on each split. A model is scored at its last step, so training needs no validation data."""
    stages.check()
    config = stages.config.model_copy(update={"data": stages.config.data.model_copy(update={"validation": None})})
    sft = stages.train_sft(config)
    stages.predict(BASELINE, sft, "validation")  # for the confusions, whichever splits are scored
    trials = {BASELINE: _score(stages, BASELINE, sft)}
    trained = {}
    for name, settings in arms.items():
        arm = config.model_copy(update=settings)
        cache = {"reference_cache": arm.training.reference_cache or stages.ledger.folder / "reference"}
        arm = arm.model_copy(update={"training": arm.training.model_copy(update=cache)})
        pairs = "pairs.jsonl" if arm.pairs == config.pairs else f"pairs-{name}.jsonl"
        trained[name] = stages.train_further(f"arm-{name}", arm, sft, pairs)
    trials |= {name: _score(stages, f"arm-{name}", model) for name, model in trained.items()}  # with one load
    for name in config.compare.votes:
        label, model = (BASELINE, sft) if name == BASELINE else (f"arm-{name}", trained[name])
        vote = choose_vote(stages, label, model, config.compare.splits)
        log.info("%s: the rule is %s", voted(name), vote.rule)
        trials[voted(name)] = {split: vote.trials[split] for split in config.compare.splits}
    return trials


def _score(stages: Stages, name: str, model: Path) -> dict[str, Trial]:
    trials: dict[str, Trial] = {}
    for split in stages.config.compare.splits:
        trials[split] = trial = stages.trial(split, stages.predict(name, model, split))
        log.info("%s: triple F1 %s on %s", name, percent(trial.evaluation.triple.f1), split)
    return trials


def _publish(comparison: Comparison, ledger: Ledger) -> None:
    key = digest(comparison.as_json())
    for name, render in OUTPUTS.items():
        ledger.stage(name, key, partial(write_text, text=render(comparison)))
