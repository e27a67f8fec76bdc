"""The triples that one row holds."""

from pvminer_fast.annotations.codebook import Codebook, Direction, is_blank
from pvminer_fast.annotations.spans import stands_at
from pvminer_fast.annotations.tables import Row
from pvminer_fast.annotations.triples import KEYS, NO_SUB_CODE, Mark, Triple, locate
from pvminer_fast.errors import UserError

MAX_TRIPLES = 1000  # of a message, or for each 10,000 characters; matching and grouping compare each with every other
_LAYOUTS = "`text` with `annotations`; `text` with `Code`, `Sub-code` and `Span`; or `query` with `answer`"


def wrong_layout(row: Row, problem: str) -> UserError:
    if "annotation_id" in row and "lead_time" in row:
        return UserError(f"{row.path} is a sheet from Label Studio, which is not read. Export the project as JSON.")
    return row.error(f"{problem}. Messages need {_LAYOUTS}. Map other headers with `data.columns` or --column.")


def check_count(row: Row, triples: int, text: str) -> None:
    if triples > (most := max(MAX_TRIPLES, len(text) // 10)):
        raise row.error(f"a message has more than {most:,} triples. Split it.")


def read_marks(row: Row, in_sheet: bool, text: str) -> list[Mark]:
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
        check_count(row, len(listed), text)
        items = [row.inner(item, f"each entry of `{column}`") for item in listed]
    marks = [Mark(Triple(*(item.text(key).strip() for key in KEYS)), item.offset("start")) for item in items]
    for triple, _ in marks:
        if not triple.code or not triple.span:
            raise row.error(f"a triple has no `{'Span' if triple.code else 'Code'}`. Fill it in, or remove the triple.")
    return marks


def as_predicted(row: Row) -> list[Mark] | None:
    """Of a review sheet's row that is still marked as invalid: the triple as the model wrote it, for scoring."""
    if "format_version" not in row or not row.text("problems") or not any(map(row.text, KEYS)):
        return None
    return [Mark(Triple(row.text("Code"), row.text("Sub-code") or NO_SUB_CODE, row.text("Span")), row.offset("start"))]


def tidy(mark: Mark, text: str) -> Mark:
    """The Span as the message spells it, with its start only if it stands there. A Span that is not there is kept."""
    if stands_at(mark.triple.span, text, mark.start):
        return mark
    found = locate(mark.triple.span, text) if text else None
    return Mark(mark.triple._replace(span=text[found[0] : found[1]]) if found else mark.triple)


def resolve(row: Row, marks: list[Mark], codebook: Codebook, direction: Direction | None) -> list[Mark]:
    """Labels as the codebook spells them. A lone label may be a path or a Sub-code.

    A lone Code on the same Span says whose Sub-code another label is, and the two are then one triple.
    """
    marks = [mark._replace(triple=codebook.respell(mark.triple)) for mark in marks]
    if all(mark.triple.code in codebook.codes for mark in marks):
        return marks
    given, found, joined = set(marks), [], set[Mark]()
    for mark in marks:
        triple = mark.triple
        meanings = codebook.meanings(triple.code, direction) if triple.sub_code == NO_SUB_CODE else []
        lone = {labels: mark._replace(triple=triple._replace(code=labels[0])) for labels in meanings}
        if beside := [labels for labels in meanings if lone[labels] != mark and lone[labels] in given]:
            meanings = beside
            joined.update(lone[labels] for labels in beside)
        if len(meanings) > 1:
            codes, (code, sub_code) = " and ".join(code for code, _ in meanings), meanings[0]
            raise row.error(f"{sub_code} is a Sub-code of {codes}. Write which is meant, as in `{code} > {sub_code}`.")
        found.append(mark._replace(triple=Triple(*meanings[0], triple.span)) if meanings else mark)
    return [mark for mark in found if mark not in joined]
