"""Results as tables for a terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from pvminer_fast.annotations.scores import METRICS, Evaluation, Metric, Score
from pvminer_fast.pipeline.phrases import RATES, decimal, gain, percent, with_interval
from pvminer_fast.pipeline.timing import read_timing

if TYPE_CHECKING:
    from pvminer_fast.annotations.agreement import Agreement
    from pvminer_fast.pipeline.check import Findings
    from pvminer_fast.pipeline.results import Results


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = (0,)) -> None:
    """`left` are the columns of words."""
    columns = (
        Column(name, justify="left" if at in left else "right", overflow="fold") for at, name in enumerate(header)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def _shares(score: Score | Metric) -> list[str]:
    return [percent(score.precision), percent(score.recall)]


def print_evaluation(evaluation: Evaluation, *, per_class: bool = False) -> None:
    gains = evaluation.against_baseline or {}
    print_table(
        ["", "Precision", "Recall", "F1 (95%)", "Macro F1", *["Gain (95%)"] * bool(gains)],
        (
            [
                METRICS[name],
                *_shares(one),
                with_interval(one),
                percent(one.macro_f1),
                *([gain(gains[name])] if gains else []),
            ]
            for name, one in evaluation.metrics.items()
        ),
    )
    for name, metric in evaluation.metrics.items():
        if per_class and metric.per_class:
            rows = ([label, one.gold, *_shares(one), percent(one.f1)] for label, one in metric.per_class.items())
            print_table([METRICS[name], "Messages", "Precision", "Recall", "F1"], rows)
    rates = ", ".join(f"{RATES[name]} {percent(rate)}" for name, rate in evaluation.rates)
    print(f"{evaluation.messages:,} messages. In percent: {rates}.")
    for note in evaluation.notes:
        print(note)
    if evaluation.confidence_auroc is not None:
        print(f"Confidence ranks right triples above wrong ones with an AUROC of {evaluation.confidence_auroc:.3f}.")
    if evaluation.gold_outside_codebook:
        print(f"Warning: the codebook does not allow {evaluation.gold_outside_codebook:,} gold triples.")


def print_agreement(agreement: "Agreement") -> None:
    print(
        f"Agreement of {agreement.annotators} annotators, on the {agreement.messages:,} messages that several labelled:"
    )
    print_table(["", *METRICS.values()], [["F1", *map(percent, agreement.f1.values())]])
    print_table(["Code", "Kappa"], ([code, decimal(kappa)] for code, kappa in agreement.kappa.items()))


def print_check(findings: "Findings") -> None:
    splits = findings.splits.values()
    has_windows = any((split.examples or 0) > split.messages for split in splits)
    print_table(
        ["", *findings.splits],
        [
            ["Messages", *(split.messages for split in splits)],
            *([["Examples, with windows", *(split.examples for split in splits)]] if has_windows else []),
            ["Messages without triples", *(split.without_triples for split in splits)],
            ["Triples", *(sum(split.labels.values()) for split in splits)],
            ["Pairs", *(split.pairs for split in splits)],
            ["Prompt tokens, median", *(split.prompt_tokens.median for split in splits)],
            ["Prompt tokens, longest", *(split.prompt_tokens.longest for split in splits)],
            ["Answer tokens, median", *(split.answer_tokens.median for split in splits)],
            ["Answer tokens, longest", *(split.answer_tokens.longest for split in splits)],
        ],
    )
    labels = dict.fromkeys(label for split in splits for label in split.labels)
    rows = ([label, *(split.labels.get(label, 0) for split in splits)] for label in labels)
    print_table(["Code: Sub-code", *findings.splits], rows)
    if findings.agreement:
        print_agreement(findings.agreement)
    print(
        f"A step on {findings.ranks} rank(s) computes {findings.tokens_computed:,.0f} tokens, where separate sequences "
        f"take {findings.tokens_pairwise:,.0f}: a saving of {findings.tokens_pairwise / findings.tokens_computed:.1f}x."
    )
    print("\n".join(f"Warning: {warning}" for warning in findings.warnings) or "No problems found.")


def _print_test_scores(columns: dict[str, Evaluation]) -> None:
    """With the gains of the last column, if it has a baseline."""
    gains = [*columns.values()][-1].against_baseline
    rows = [[title, *(percent(one.metrics[name].f1) for one in columns.values())] for name, title in METRICS.items()]
    if gains:
        rows = [[*row, gain(gains[name])] for row, name in zip(rows, METRICS, strict=True)]
    print_table(["Test F1", *columns, *["Gain (95%)"] * bool(gains)], rows)


def print_results(results: "Results") -> None:
    _print_test_scores({model.title: model.test for model in results.models.values()})
    if results.vote:
        exported = results.models[results.exported]
        _print_test_scores({exported.title: exported.test, "With a vote": results.vote.test})
    print(*results.notes, results.verdict, sep="\n")
    if results.overview and results.overview.folds:
        print(
            f"Over all {len(results.overview.folds)} folds, with the gain over giving each message the commonest label:"
        )
        print_evaluation(results.overview.test)


def print_timing(output_dir: Path) -> None:
    timing = read_timing(output_dir)
    if timing.stages:
        print_table(*timing.table, left=(0, 3))
    for note in timing.notes:
        print(note)
