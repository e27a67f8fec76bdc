"""`predict`."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pvminer_fast.commands.options import Base, Column, Data, column_names
from pvminer_fast.config import PredictConfig
from pvminer_fast.config.schema import with_numbers
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError

app = typer.Typer()

_DEFAULTS = PredictConfig()
_OWN = "the model's own"
_OVERWRITE = "Drop other models' predictions in OUTPUT; with --endpoint, all of them."


@app.command()
def predict(
    model: Annotated[
        str, typer.Option(help="A hub name, model folder or adapter folder; or the endpoint's name for it.")
    ],
    data: Data,
    output: Annotated[Path, typer.Option(help="Where to write: .jsonl, or .xlsx or .csv to review and correct.")],
    format: Annotated[Literal["auto", "label-studio"], typer.Option(help="`auto` goes by the output's name.")] = "auto",
    columns: Column = None,
    window: Annotated[
        int | None, typer.Option(min=0, help="Characters past which a text is cut; 0 is never.", show_default=_OWN)
    ] = None,
    codebook: Annotated[str | None, typer.Option(help="`pv-miner`, or a file's path.", show_default=_OWN)] = None,
    template: Annotated[str | None, typer.Option(help="As data.template.", show_default=_OWN)] = None,
    system: Annotated[str | None, typer.Option(help="As data.system.", show_default=_OWN)] = None,
    other_prompt: Annotated[
        bool, typer.Option("--other-prompt", help="Allow another prompt than in training.")
    ] = False,
    base: Base = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="A longer reply is cut off.")] = _DEFAULTS.max_new_tokens,
    batch_size: Annotated[str, typer.Option(help="Answers under way at once, or `auto`.")] = "auto",
    precision: Annotated[Literal["auto", "bf16", "fp32"], typer.Option(help="Of a local model.")] = _DEFAULTS.precision,
    constrained: Annotated[bool, typer.Option(help="Let the model write only valid answers.")] = False,
    samples: Annotated[int | None, typer.Option(min=1, help="Vote over this many sampled answers.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Of the samples.", show_default=str(_DEFAULTS.seed))] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Of the samples.", show_default=str(_DEFAULTS.temperature))
    ] = None,
    vote: Annotated[
        str | None, typer.Option(help="`agreement`, or the share of samples that a triple needs.", show_default=_OWN)
    ] = None,
    drafts: Annotated[bool, typer.Option(help="Verify several likely tokens in each pass.")] = _DEFAULTS.drafts,
    kernels: Annotated[Literal["auto", "triton", "torch"], typer.Option(help="Of a local model.")] = _DEFAULTS.kernels,
    workers: Annotated[str, typer.Option(help="Processes that share the messages; `auto` is one a GPU.")] = "auto",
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
    """Write each message's reply and its triples with confidences. Run again, it continues where it stopped."""
    options = dict(locals())  # `predict_with` takes each by the same name

    from pvminer_fast.inference.request import predict_with

    options["extra_body"] = None if extra_body is None else _json_object(extra_body)
    options["columns"] = column_names(columns)
    predictions = predict_with(**options)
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
