"""The triples that one row holds."""

from pvminer_fast.annotations.codebook import Codebook, is_blank
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import KEYS, Triple, locate
from pvminer_fast.errors import UserError

MAX_TRIPLES = 1000  # of a message; matching and grouping compare each with every other
_LAYOUTS = "`text` with `annotations`; `text` with `Code`, `Sub-code` and `Span`; or `query` with `answer`"


def wrong_layout(row: Row, problem: str) -> UserError:
    task = isinstance(row["data"], dict) and ("annotations" in row or "predictions" in row)
    if task or ("annotation_id" in row and "lead_time" in row):
        return UserError(f"{row.path} is a Label Studio export, which is not read. Convert it to {_LAYOUTS}.")
    return row.error(f"{problem}. Messages need {_LAYOUTS}.")


def check_count(row: Row, triples: int) -> None:
    if triples > MAX_TRIPLES:
        raise row.error(f"a message has more than {MAX_TRIPLES:,} triples. Split it.")


def read_triples(row: Row, in_sheet: bool) -> list[Triple]:
    if in_sheet:
        if "Span" not in row:
            raise wrong_layout(row, "no `Span` column")
        items = [] if all(is_blank(row.text(key)) for key in KEYS) else [row]
    else:
        column = "annotations" if "annotations" in row or "query" not in row else "answer"
        if column not in row:
            raise wrong_layout(row, "no `Span` column" if "Code" in row else "no labels")
        listed = row.parsed(column)
        listed = row.inner(listed, f"`{column}`")["results"] if isinstance(listed, dict) else listed
        if not isinstance(listed, list):
            raise row.error(f"`{column}` must be a list of Code, Sub-code and Span. Write [] where there are none.")
        check_count(row, len(listed))
        items = [row.inner(item, f"each entry of `{column}`") for item in listed]
    triples = [Triple(*(item.text(key).strip() for key in KEYS)) for item in items]
    for triple in triples:
        if not triple.code or not triple.span:
            raise row.error(f"a triple has no `{'Span' if triple.code else 'Code'}`. Fill it in, or remove the triple.")
    return triples


def tidy(triple: Triple, text: str, codebook: Codebook) -> Triple:
    """Labels as the codebook spells them, and the Span as the message does. A Span that is not there is kept."""
    found = locate(triple.span, text) if text else None
    return codebook.respell(triple._replace(span=text[found[0] : found[1]]) if found else triple)
