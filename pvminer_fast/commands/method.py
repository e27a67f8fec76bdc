"""The method's commands: `run`, and each of its stages alone."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pvminer_fast.commands.options import ConfigFile, Overrides
from pvminer_fast.config import PredictConfig, load_config
from pvminer_fast.config.schema import with_numbers
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError

if TYPE_CHECKING:
    from pvminer_fast.annotations.codebook import Codebook
    from pvminer_fast.annotations.prompts import Prompter

app = typer.Typer()

Book = Annotated[str, typer.Option("--codebook", help="`pv-miner`, or a YAML file.")]
Data = Annotated[Path, typer.Option(help="A file of messages, or `sample`.")]
Gold = Annotated[Path, typer.Option(help="A file of annotated messages, or `sample`.")]
Predictions = Annotated[Path, typer.Option(help="What `predict` wrote, or any file of annotated messages.")]
Output = Annotated[Path, typer.Option(help="Where to write.")]
Template = Annotated[str | None, typer.Option(help="A prompt template in place of ours, as data.template.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_DEFAULTS = PredictConfig()
_OVERWRITE = "Drop other models' predictions in OUTPUT; with --endpoint, all of them."


def _codebook(book: str) -> "Codebook":
    from pvminer_fast.annotations.codebook import Codebook

    return Codebook.load(book)


def _prompter(book: str, template: str | None, system: str | None = None) -> "Prompter":
    from pvminer_fast.annotations.prompts import Prompter

    return Prompter(_codebook(book), template, system)


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Go from annotated messages to a scored, exported model and a report, resuming where it stopped."""
    from pvminer_fast.commands.tables import print_results
    from pvminer_fast.pipeline.processes import prompt_options
    from pvminer_fast.pipeline.run import run as run_stages

    settings = load_config(config, overrides or ())
    print_results(run_stages(settings))
    options = [*prompt_options(settings), *["--constrained"] * settings.predict.constrained]
    usage = shlex.join(["predict", f"--model={settings.output_dir / 'model'}", *options])
    print(f"Report: {settings.output_dir / 'report.html'}")
    print(f"Use the model: pvminer-fast {usage} --data FILE --output FILE")


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="The ranks that will train; the token saving depends on it.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Report on the data, lengths, labels and token saving, without loading weights."""
    from pvminer_fast.commands.tables import print_check
    from pvminer_fast.pipeline.check import check as check_data

    found = check_data(load_config(config, overrides or ()), gpus)
    if as_json:
        print(found.model_dump_json(indent=1))
    else:
        print_check(found)


@app.command()
def predict(
    model: Annotated[
        str, typer.Option(help="A hub name, model folder or adapter folder; or the endpoint's name for it.")
    ],
    data: Data,
    output: Output,
    book: Book,  # no default: nothing would show that the prompt is not the one that the model was trained on
    template: Template = None,
    system: Annotated[str | None, typer.Option(help="The system message used in training, as data.system.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="A longer reply is cut off.")] = _DEFAULTS.max_new_tokens,
    batch_size: Annotated[int, typer.Option(min=1, help="Messages under way at once.")] = _DEFAULTS.batch_size,
    precision: Annotated[Literal["auto", "bf16", "fp32"], typer.Option(help="Of a local model.")] = _DEFAULTS.precision,
    constrained: Annotated[bool, typer.Option(help="Let a local model write only valid answers.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=_OVERWRITE)] = False,
    skip_too_long: Annotated[bool, typer.Option("--skip-too-long", help="Leave over-long prompts unanswered.")] = False,
    endpoint: Annotated[str | None, typer.Option(help="Send the messages to this OpenAI-compatible URL.")] = None,
    retries: Annotated[
        int | None, typer.Option(min=0, help="For each request to the endpoint.", show_default="5")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.1, help="Seconds to wait for the endpoint.", show_default="600")
    ] = None,
    extra_body: Annotated[str | None, typer.Option(help="A JSON object added to each request to the endpoint.")] = None,
) -> None:
    """Write each message's greedy reply and its triples with confidences. Run again, it continues where it stopped."""
    from pvminer_fast.inference.endpoint import Endpoint
    from pvminer_fast.inference.local import LocalModel
    from pvminer_fast.inference.predict import Predictor, predict_file

    predictor: Predictor
    options: dict[str, Any] = {"retries": retries, "timeout": timeout, "extra_body": extra_body}
    served = {name: value for name, value in options.items() if value is not None}
    if endpoint is not None:
        if constrained or precision != "auto":
            option = "--constrained" if constrained else "--precision"
            raise UserError(f"{option} needs a local model. Leave out either it or --endpoint.")
        served |= {"extra_body": _json_object(extra_body or "{}"), "api_key": os.environ.get("PVMINER_API_KEY")}
        predictor = Endpoint(endpoint, model, max_new_tokens, batch_size, skip_too_long=skip_too_long, **served)
    elif served:
        raise UserError(f"--{next(iter(served)).replace('_', '-')} needs --endpoint. Leave it out for a local model.")
    else:
        settings = PredictConfig(
            max_new_tokens=max_new_tokens, batch_size=batch_size, precision=precision, constrained=constrained
        )
        predictor = LocalModel(model, settings, skip_too_long=skip_too_long)
    predictions = predict_file(predictor, data, _prompter(book, template, system), output, overwrite=overwrite)
    print(f"{output}: {_summary(predictions.rows())}")


def _json_object(text: str) -> dict[str, Any]:
    extra = json.loads(json.dumps(with_numbers(parse_yaml(text, "--extra-body")), default=str))
    if not isinstance(extra, dict):
        raise UserError('--extra-body must be a JSON object, such as {"repetition_penalty": 1}.')
    return extra


def _summary(rows: Iterable[dict[str, Any]]) -> str:
    counts, problems = Counter[str](), Counter[str]()
    for row in rows:
        invalid = sum(not triple["valid"] for triple in row["triples"])
        counts.update(rows=1, cut_off=row["cut_off"], triples=len(row["triples"]), invalid=invalid)
        problems.update(name for triple in row["triples"] for name in triple["problems"])
    reasons = ", ".join(f"{count:,} {name}" for name, count in problems.most_common())
    line = "{rows:,} predictions, {cut_off:,} cut off, {invalid:,} of {triples:,} triples invalid".format_map(counts)
    return f"{line} ({reasons})" if reasons else line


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

    wanted = kinds.replace(",", " ").split()
    counts = write_pairs(data, _prompter(book, template), output, confusions=confusions, kinds=wanted, seed=seed)
    print(f"{output}: {counts.total():,} pairs ({', '.join(f'{counts[kind]:,} {kind}' for kind in wanted)})")


@app.command()
def evaluate(
    gold: Gold,
    predictions: Predictions,
    book: Book = "pv-miner",
    baseline: Annotated[Path | None, typer.Option(help="Another system's predictions, to compare with.")] = None,
    group_by: Annotated[str | None, typer.Option(help="A column, such as the patient, to resample by.")] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Also print each label's scores.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score predictions by the paper's protocol and by exact triples, with 95% intervals."""
    from pvminer_fast.annotations.files import evaluate as evaluate_files
    from pvminer_fast.commands.tables import print_evaluation

    evaluation = evaluate_files(gold, predictions, _codebook(book), baseline=baseline, group_by=group_by)
    if as_json:
        print(evaluation.model_dump_json(indent=1))
    else:
        print_evaluation(evaluation, per_class=per_class)


@app.command()
def export(
    model: Annotated[str, typer.Option(help="An adapter folder.")],
    output: Annotated[Path, typer.Option(help="A new folder for the merged model.")],
    dtype: Annotated[Literal["auto", "bf16", "fp16", "fp32"], typer.Option(help="auto keeps the base's.")] = "auto",
) -> None:
    """Merge an adapter into its base, shard by shard, as a model that loads without this package."""
    from pvminer_fast.training.export import export as export_model

    export_model(model, output, dtype)
    print(f"{output}: the merged model")
