"""From the options of `predict`, on the command line or in Python, to its predictions."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import messages_from
from pvminer_fast.annotations.prompt_record import PromptRecord
from pvminer_fast.annotations.tables import Columns, Data, read_rows
from pvminer_fast.config import PredictConfig, ReadingConfig
from pvminer_fast.config.schema import validate
from pvminer_fast.errors import UserError
from pvminer_fast.inference.asking import Predictor
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import Predictions, predict_file, predict_messages
from pvminer_fast.inference.reviewing import SHEETS, Format, predict_for_review
from pvminer_fast.models.record import vote_rule

_REQUESTS = 64  # under way at once, where the batch size is `auto`


def predict_with(
    model: str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    codebook: str | os.PathLike[str] | Codebook | None = None,
    template: str | os.PathLike[str] | None = None,
    system: str | None = None,
    other_prompt: bool = False,
    columns: Mapping[str, str] | None = None,
    window: int | None = None,
    format: Format = "auto",
    base: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    skip_too_long: bool = False,
    workers: int | str = "auto",
    endpoint: str | None = None,
    retries: int | None = None,
    timeout: float | None = None,
    extra_body: Mapping[str, Any] | None = None,
    **decoding: Any,
) -> Predictions:
    """`decoding` holds keys of the config's `predict` section."""
    predictor: Predictor
    decoding = {name: value for name, value in decoding.items() if value is not None}
    if "samples" not in decoding:
        _refuse(
            [name for name in ("seed", "temperature", "vote") if name in decoding],
            "needs --samples. Give both or neither.",
        )
    if overwrite and output is None:
        raise UserError("--overwrite needs an output.")
    if format not in get_args(Format):
        raise UserError(f"--format must be one of: {', '.join(get_args(Format))}.")
    if format != "auto" and Path(output or "").suffix.lower() != ".json":
        raise UserError(f"--format {format} needs an output whose name ends with .json.")
    validate(ReadingConfig, {"window": window or None, "columns": columns or {}}, "predict")
    settings = validate(PredictConfig, decoding, "predict")
    options: dict[str, Any] = {"retries": retries, "timeout": timeout, "extra_body": extra_body}
    served = {name: value for name, value in options.items() if value is not None}
    if endpoint is None:
        _refuse(served, "needs --endpoint. Leave it out for a local model.")
        predictor = LocalModel(
            str(model),
            settings,
            skip_too_long=skip_too_long,
            base=str(base) if base else None,
            other_prompt=other_prompt,
            workers=workers,
        )
        record = predictor.prompt
    else:
        local = {
            "no_drafts": not settings.drafts,
            "kernels": settings.kernels != "auto",
            "workers": workers != "auto",
            "precision": settings.precision != "auto",
            "base": base,
            "other_prompt": other_prompt,
        }
        _refuse(
            [name for name, value in local.items() if value],
            "needs a local model. Leave out either it or --endpoint.",
        )
        served |= {"skip_too_long": skip_too_long, "api_key": os.environ.get("PVMINER_API_KEY")}
        served |= {"constrained": settings.constrained, "rule": vote_rule(settings.vote, None), **settings.sampling}
        concurrency = _REQUESTS if settings.batch_size == "auto" else settings.batch_size
        predictor = Endpoint(endpoint, str(model), settings.max_new_tokens, concurrency, **served)
        record = PromptRecord()
    prompter = record.prompter(
        Codebook.load(codebook) if codebook else None, str(template) if template else None, system, window
    )
    headers = Columns(columns) if columns else Columns(record.columns, optional=True)
    try:
        if output is None:
            messages = messages_from(read_rows(data, headers), None, context=prompter.context)
            return predict_messages(predictor, messages, prompter)
        path = Path(output).expanduser()
        write = predict_for_review if format != "auto" or path.suffix.lower() in SHEETS else predict_file
        return write(predictor, data, prompter, path, overwrite=overwrite, columns=headers)
    finally:
        if isinstance(predictor, LocalModel):  # a notebook keeps an error's frames, and would keep the workers too
            predictor.close()


def _refuse(given: Iterable[str], why: str) -> None:
    for name in given:
        raise UserError(f"--{name.replace('_', '-')} {why}")
