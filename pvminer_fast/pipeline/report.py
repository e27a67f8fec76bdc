"""One HTML page about a finished run. It loads nothing, runs no script and holds no message text unless asked."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import count_confusions
from pvminer_fast.annotations.matching import all_comparable
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.metrics import in_sections
from pvminer_fast.annotations.predictions import read_replies
from pvminer_fast.annotations.scores import METRICS
from pvminer_fast.annotations.triples import Triple, parse_output
from pvminer_fast.config import Config
from pvminer_fast.pipeline import charts, opening, phrases
from pvminer_fast.pipeline.check import Findings
from pvminer_fast.pipeline.results import HELD_OUT, Results, data_name, predictions_name
from pvminer_fast.pipeline.timing import read_timing

_CURVES = {
    "loss": "Loss",
    "samples/f1": "Mean F1 of the samples",
    "samples/distinct": "Distinct samples of a message",
    "logps/chosen": "Log-likelihood of the chosen answers",
    "gate/share": "Share of tokens under the gate",
    "logps/rejected": "Log-likelihood of the rejected answers",
    "rewards/margins": "Reward margin",
    "rewards/accuracies": "Share of pairs ranked rightly",
}


def render_report(folder: Path, results: Results, config: Config, codebook: Codebook) -> str:
    assert results.overview
    messages = {split: read_messages(folder / data_name(split), codebook) for split in ("train", *HELD_OUT)}

    def predicted(model: str, split: str) -> list[tuple[Message, tuple[Triple, ...]]]:
        replies = read_replies(folder / predictions_name(model, split), messages[split], same_file=True)
        parts = zip(*in_sections(messages[split], replies), strict=True)
        return [(message, all_comparable(parse_output(reply.output).triples, codebook)) for message, reply in parts]

    confusions = {
        model.title: count_confusions(((one.triples, given) for one, given in predicted(name, "validation")), codebook)
        for name, model in results.models.items()
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pvminer_fast.pipeline"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": phrases.percent,
        "with_interval": phrases.with_interval,
        "gain": phrases.gain,
        "decimal": phrases.decimal,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        levels = [
            _level(
                field,
                name,
                messages["train"],
                results,
                {title: getattr(one, name) for title, one in confusions.items()},
            )
            for field, name in enumerate(("code", "sub_code"))
        ]
    mistakes = _mistakes(predicted(results.exported, "test"), codebook)
    return environment.get_template("report.html.jinja").render(
        results=results,
        overview=results.overview,
        exported=opening.what_was_exported(results, config.model, len(messages["train"])),
        how_good=list(opening.how_good(results.overview)),
        doubts=list(opening.doubts(results.overview)),
        meanings=opening.MEANINGS,
        config=config,
        findings=Findings.load(folder / "check.json"),
        metrics=METRICS,
        rates=phrases.RATES,
        levels=[level for level in levels if level["labels"]],
        curves={model.title: _curves(folder / name) for name, model in results.models.items()},
        timing=read_timing(folder),
        mistakes=list(islice(mistakes, config.report.examples)),
    )


def _level(field: int, name: str, train: list[Message], results: Results, confusions: dict[str, Any]) -> dict[str, Any]:
    """What the page shows for Codes, or for Sub-codes."""
    frequency = Counter(label for message in train for label in {triple[field] for triple in message.triples})
    scores = {model.title: model.test.metrics[name].per_class or {} for model in results.models.values()}
    labels = {label: score.gold for per_class in scores.values() for label, score in per_class.items()}
    tables = list(confusions.values())
    return {
        "title": METRICS[name],
        "frequency": frequency,
        "labels": sorted(labels.items(), key=lambda item: -frequency[item[0]]),
        "scores": scores,
        "scatter": charts.f1_against_frequency(frequency, scores),
        "heat_maps": {title: charts.heat_map(counts, tables) for title, counts in confusions.items() if any(tables)},
    }


def _curves(folder: Path) -> dict[str, str]:
    training, validation = (
        [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        for path in (folder / "metrics.jsonl", folder / "validation.jsonl")
    )
    logged = {name for line in training for name in line}
    return {title: charts.curve(name, training, validation) for name, title in _CURVES.items() if name in logged}


def _mistakes(predicted: list[tuple[Message, tuple[Triple, ...]]], codebook: Codebook) -> Iterator[dict[str, Any]]:
    for message, given in predicted:
        gold = all_comparable(message.triples, codebook)
        missed = [triple for triple in gold if triple not in given]
        wrong = [triple for triple in dict.fromkeys(given) if triple not in gold]
        if missed or wrong:
            yield {"message": message, "triples": {"Missed": missed, "Not in the gold": wrong}}
