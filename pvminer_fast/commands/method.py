"""The method's commands: `run`, and each of its stages alone."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pvminer_fast.commands.options import (
    AsJson,
    Base,
    Book,
    Column,
    ConfigFile,
    Data,
    Gold,
    Output,
    Overrides,
    Predictions,
    Settle,
    Template,
    column_names,
)
from pvminer_fast.config import ReadingConfig, load_config

if TYPE_CHECKING:
    from pvminer_fast.annotations.codebook import Codebook

app = typer.Typer()


def _codebook(book: str) -> "Codebook":
    from pvminer_fast.annotations.codebook import Codebook

    return Codebook.load(book)


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Annotated messages, or an annotation tool's export.")],
    output: Annotated[Path, typer.Option(help="The folder for config.yaml and codebook.yaml.")] = Path(),
    model: Annotated[str, typer.Option(help="The model to train.")] = "Qwen/Qwen2.5-1.5B-Instruct",
    columns: Column = None,
    documents: Annotated[Path | None, typer.Option(help="The texts, if FILE is a sheet of coded segments.")] = None,
) -> None:
    """Write a first config and codebook from your data."""
    from pvminer_fast.pipeline.first_config import write_first_config

    print(write_first_config(file, output, model, ReadingConfig(columns=column_names(columns), documents=documents)))


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Go from annotated messages to a scored, exported model and a report, resuming where it stopped."""
    from pvminer_fast.commands.tables import print_results, print_timing
    from pvminer_fast.models.record import RECORD_FILE
    from pvminer_fast.pipeline.run import run as run_stages

    settings = load_config(config, overrides or ())
    print_results(results := run_stages(settings))
    print_timing(settings.output_dir)
    recorded = (settings.output_dir / "model" / RECORD_FILE).exists()
    prompt = {} if recorded else settings.data.model_dump(include={"codebook", "template", "system"}, exclude_none=True)
    options = [
        *(f"--{name}={value}" for name, value in prompt.items()),
        *["--constrained"] * settings.predict.constrained,
    ]
    usage = shlex.join(["predict", f"--model={settings.output_dir / 'model'}", *options])
    print(f"Report: {settings.output_dir / 'report.html'}")
    print(f"Use the model: pvminer-fast {usage} --data FILE --output FILE")
    if vote := results.vote:
        sampling = settings.predict.model_dump(include={"temperature", "seed"}, exclude_defaults=True)
        sampling = {"samples": vote.samples} | sampling | ({} if recorded else {"vote": vote.rule})
        print("For the vote, add", *(f"--{name}={value}" for name, value in sampling.items()))


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="The ranks that will train; the token saving depends on it.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Report on the data, lengths, labels and token saving, without loading weights."""
    from pvminer_fast.annotations.annotators import Unsettled
    from pvminer_fast.commands.tables import print_agreement, print_check
    from pvminer_fast.pipeline.check import agreement_in
    from pvminer_fast.pipeline.check import check as check_data

    settings = load_config(config, overrides or ())
    try:
        found = check_data(settings, gpus)
    except Unsettled:  # the figures help to choose a rule
        if agreement := agreement_in(settings):
            print(agreement.model_dump_json(indent=1)) if as_json else print_agreement(agreement)
        raise
    if as_json:
        print(found.model_dump_json(indent=1))
    else:
        print_check(found)


@app.command()
def confusions(gold: Gold, predictions: Predictions, output: Output, book: Book = "pv-miner") -> None:
    """Count the labels that a model confuses. Use the validation split, never the test split."""
    from pvminer_fast.annotations.files import write_confusions

    found = write_confusions(gold, predictions, _codebook(book), output)
    codes, sub_codes = (sum(sum(row.values()) for row in table.values()) for table in (found.code, found.sub_code))
    print(f"{output}: {codes:,} Code and {sub_codes:,} Sub-code confusions")


@app.command()
def pairs(
    data: Data,
    output: Output,
    book: Book = "pv-miner",
    confusions: Annotated[Path | None, typer.Option(help="From `confusions`; without it, labels are uniform.")] = None,
    kinds: Annotated[str, typer.Option(help="Kinds of rejected answer, with commas.")] = "confusion,missing,extra",
    template: Template = None,
    seed: int = 0,
) -> None:
    """Build up to three rejected answers for each annotated message."""
    from pvminer_fast.annotations.files import write_pairs
    from pvminer_fast.annotations.prompts import Prompter

    wanted = kinds.replace(",", " ").split()
    counts = write_pairs(
        data, Prompter(_codebook(book), template), output, confusions=confusions, kinds=wanted, seed=seed
    )
    print(f"{output}: {counts.total():,} pairs ({', '.join(f'{counts[kind]:,} {kind}' for kind in wanted)})")


@app.command()
def evaluate(
    gold: Gold,
    predictions: Predictions,
    book: Annotated[
        str | None,
        typer.Option("--codebook", help="`pv-miner`, or a YAML file.", show_default="pv-miner, if it fits the gold"),
    ] = None,
    baseline: Annotated[Path | None, typer.Option(help="Another system's predictions, to compare with.")] = None,
    group_by: Annotated[str | None, typer.Option(help="A column, such as the patient, to resample by.")] = None,
    columns: Column = None,
    disagreement: Settle = "refuse",
    per_class: Annotated[bool, typer.Option("--per-class", help="Also print each label's scores.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score predictions by the paper's protocol and by exact triples, with 95% intervals."""
    from pvminer_fast.annotations.files import evaluate as evaluate_files
    from pvminer_fast.commands.tables import print_evaluation

    reading = ReadingConfig(columns=column_names(columns), disagreement=disagreement)
    evaluation = evaluate_files(
        gold, predictions, _codebook(book) if book else None, baseline=baseline, group_by=group_by, reading=reading
    )
    if as_json:
        print(evaluation.model_dump_json(indent=1))
    else:
        print_evaluation(evaluation, per_class=per_class)


@app.command()
def export(
    model: Annotated[str, typer.Option(help="An adapter folder.")],
    output: Annotated[Path, typer.Option(help="A new folder for the merged model.")],
    dtype: Annotated[Literal["auto", "bf16", "fp16", "fp32"], typer.Option(help="auto keeps the base's.")] = "auto",
    base: Base = None,
) -> None:
    """Merge an adapter into its base, shard by shard, as a model that loads without this package."""
    from pvminer_fast.training.export import export as export_model

    export_model(model, output, dtype, base)
    print(f"{output}: the merged model")
