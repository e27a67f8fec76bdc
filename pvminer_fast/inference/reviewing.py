"""Predicting into a file that people correct. Until that is whole, the replies are kept beside it as JSON Lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.review import label_studio, sheets
from pvminer_fast.annotations.review.items import in_review_order, read_sources
from pvminer_fast.annotations.tables import Columns, Data, read_rows, source_of
from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import refuse_overwrite, write_new
from pvminer_fast.files.writing import write_bytes
from pvminer_fast.inference.asking import Predictor
from pvminer_fast.inference.predict import Predictions, predict_file

Format = Literal["auto", "label-studio"]
SHEETS = (".xlsx", ".csv")
_OURS = ("confidence", "problems", "text_start", "format_version")


def predict_for_review(
    predictor: Predictor, data: Data, prompter: Prompter, output: Path, *, overwrite: bool, columns: Columns
) -> Predictions:
    """A workbook or a CSV file by the name's ending, or else Label Studio's tasks, with their set-up beside them."""
    kind, codebook = output.suffix.lower(), prompter.codebook
    set_up = {} if kind in SHEETS else {output.with_suffix(".xml"): label_studio.labelling_config(codebook)}

    def refuse_others() -> None:
        if output.exists() and not overwrite and _is_ours(output):
            raise UserError(f"{output} exists, and may hold corrections. Give another name, or --overwrite.")
        refuse_overwrite(output, _is_ours, "Give the output another name.", [source_of(data)])

    refuse_others()
    data = list(data) if isinstance(data, Iterator) else data
    sources = read_sources(read_rows(data, columns), prompter.context)
    write_new(set_up, "Remove it, or give the output another name.")
    partial = output.with_name(f"{output.name}.partial.jsonl")
    rows = list(predict_file(predictor, data, prompter, partial, overwrite=overwrite, columns=columns).rows())
    items = in_review_order(sources, rows)
    refuse_others()
    write = {".xlsx": sheets.as_workbook, ".csv": sheets.as_csv}.get(kind, label_studio.as_tasks)
    write_bytes(output, write(items, codebook))
    partial.unlink()
    return Predictions(lambda: iter(rows))


def _is_ours(path: Path) -> bool:
    if path.suffix.lower() not in SHEETS:
        text = path.read_bytes() if path.is_file() else b""
        return f'"model_version": "{label_studio.MODEL_VERSION}"'.encode() in text and b'"annotations"' not in text
    try:
        first = next(read_rows(path))
    except UserError:
        return False
    return all(name in first for name in _OURS)
