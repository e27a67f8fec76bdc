"""From a tool's offsets to code points. One counting is chosen for a whole export, by the evidence of all its marks."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.tools.tasks import Counting, Export, Highlight, Task

type Ranges = tuple[tuple[int, int], ...]  # in code points

_UNFIT = 8  # the doubt of a mark that leaves the text or contradicts its quote
_UNHINTED = 4
_CUT = 2  # of an edge inside a word
_UNSPOKEN = re.compile(r"\s+|\\[nr]|[\ufeff\u200b]")  # Label Studio quotes a line end as a backslash and an n
_WITHIN_WORD = re.compile(r"(?:(?=[\0-\u0dff\u1e00-\u1fff])[^\W_]){2}")  # in the scripts that put spaces between words
_ODD_LINE_END = {None: "(?!)", 1: r"\r\n", 2: r"(?<!\r)\n"}


def squeezed(text: str) -> str:
    """What a quote and the text must agree on."""
    return unicodedata.normalize("NFC", _UNSPOKEN.sub("", text))


def located(export: Export) -> Iterator[list[Ranges]]:
    """For each task, where each of its marks stands."""
    countings = _ranked(export)
    cutting = []
    for task in export.tasks:
        found = [_locate(export, task, mark, countings) for mark in task.marks]
        if any(
            _doubt(task.text, mark, trimmed(task.text, ranges)) >= _CUT
            for mark, ranges in zip(task.marks, found, strict=True)
            if mark.quote is None
        ):
            cutting.append(task.number)
        yield found
    if cutting:
        warn_once(
            f"{export.path}: {len(set(cutting))} row(s), first row {cutting[0]}, have a span that begins or ends "
            f"inside a word, or differs from its name. Compare them with {export.tool}: the offsets may have slipped."
        )


def fits(text: str, mark: Highlight, countings: list[Counting]) -> bool:
    return any(_doubt(text, mark, _ranges(text, mark, counting)) < _UNFIT for counting in countings)


def _locate(export: Export, task: Task, mark: Highlight, countings: list[Counting]) -> Ranges:
    """A quote can vouch for another counting than the export's, as where a program added some of the spans."""
    for counting in countings[: 1 if mark.quote is None else None]:
        ranges = _ranges(task.text, mark, counting)
        if ranges is not None and _doubt(task.text, mark, ranges) < _UNFIT:
            return ranges
    offsets = ", ".join(f"{start} to {end}" for start, end in mark.fragments)
    problem = (
        f"does not fit in the text, counted in {countings[0]}"
        if mark.quote is None
        else "does not hold the text that it quotes, however the offsets are counted"
    )
    raise export.error(
        task.number,
        f"{mark.place} at {offsets} {problem}. The text may have changed since it was labelled. "
        f"Restore it, or mend the span in {export.tool}.",
    )


def _ranked(export: Export) -> list[Counting]:
    """The least doubtful counting first. The tool's rule wins a tie. Says what no quote confirms."""
    rule = export.countings[0]
    doubts = dict.fromkeys(export.countings, 0)
    unquoted: dict[Counting, list[tuple[int, int]]] = {counting: [] for counting in doubts}  # rows and their spans
    for task in export.tasks:
        if all(mark.quote is not None and fits(task.text, mark, [rule]) for mark in task.marks):
            continue
        for counting in doubts:
            found = [(mark, _ranges(task.text, mark, counting)) for mark in task.marks]
            doubts[counting] += sum(_doubt(task.text, mark, ranges) for mark, ranges in found)
            spans = tuple(ranges and trimmed(task.text, ranges) for mark, ranges in found if mark.quote is None)
            unquoted[counting].append((task.number, hash(spans)))
    best, *others = ranked = sorted(doubts, key=doubts.__getitem__)

    def rows_apart(other: Counting) -> list[int]:
        return sorted({ours[0] for ours, theirs in zip(unquoted[best], unquoted[other], strict=True) if ours != theirs})

    if rows := rows_apart(rule):
        warn_once(
            f"{export.path}: offsets are read as {best}, which fits the text better than {export.tool}'s usual {rule}. "
            f"This moves spans in {len(rows)} row(s), first row {rows[0]}. Compare one with {export.tool}."
        )
    for other in others:
        if doubts[other] == doubts[best] and (rows := rows_apart(other)):
            warn_once(
                f"{export.path}: offsets are read as `{best}`, but nothing in the export rules out `{other}`. "
                f"That would move spans in {len(rows)} row(s), first row {rows[0]}. Compare one with {export.tool}."
            )
            break
    return ranked


def trimmed(text: str, ranges: Ranges) -> Ranges:
    """Without the white space at their edges, or those that hold nothing else."""
    pieces = ((end, text[start:end].lstrip()) for start, end in ranges)
    return tuple((end - len(piece), end - len(piece) + len(piece.rstrip())) for end, piece in pieces if piece)


def _doubt(text: str, mark: Highlight, ranges: Ranges | None) -> int:
    """How unlike a person's selection these ranges are."""
    if ranges is None:
        return _UNFIT
    doubt = 0
    if (said := mark.hint if mark.quote is None else mark.quote) is not None:
        held, said = squeezed(" ".join(text[start:end] for start, end in ranges)), squeezed(said)
        if held == said:
            return 0
        if mark.quote is not None:
            return _UNFIT
        doubt = 1 if held.startswith(said) else _UNHINTED
    for start, end in ranges:
        for edge, inner in ((start, start), (end, end - 1)):
            if edge and _WITHIN_WORD.match(text, edge - 1):
                doubt += _CUT
            elif start < end and text[inner].isspace():
                doubt += 1
    return min(doubt, _UNFIT - 1)


def _ranges(text: str, mark: Highlight, counting: Counting) -> Ranges | None:
    """None where an offset is outside the text or inside a character."""
    ruler, ranges = _ruler(text, counting.unit, counting.line_end), []
    for start, end in mark.fragments:
        first = ruler.code_point(start - counting.first)
        last = ruler.code_point(end - counting.first + counting.inclusive)
        if first is None or last is None or not 0 <= first <= last <= len(text):
            return None
        ranges.append((first, last))
    return tuple(ranges)


class _Ruler:
    """The pieces of a text that count for more or less than their code points."""

    def __init__(self, text: str, unit: str, line_end: int | None) -> None:
        self.offsets: list[int] = []  # where each piece begins, as the tool counts
        self.pieces: list[tuple[int, str, int]] = []  # its start in code points, its text, and what it counts for
        ahead = 0
        for start, piece, width in _odd_pieces(text, unit, line_end):
            self.offsets.append(start + ahead)
            self.pieces.append((start, piece, width))
            ahead += width - len(piece)

    def code_point(self, offset: int) -> int | None:
        at = bisect_right(self.offsets, offset) - 1
        if at < 0:
            return offset
        (start, piece, width), past = self.pieces[at], offset - self.offsets[at]
        if past >= width:
            return start + len(piece) + past - width
        return start if past == 0 or piece == "\n" else None


_ruler = lru_cache(maxsize=8)(_Ruler)


def _odd_pieces(text: str, unit: str, line_end: int | None) -> Iterator[tuple[int, str, int]]:
    if unit == "grapheme clusters" and not text.isascii():
        import regex

        return ((found.start(), found[0], 1) for found in regex.finditer(r"\X", text) if len(found[0]) > 1)
    pattern = _ODD_LINE_END[1 if unit == "grapheme clusters" else line_end]
    if unit == "UTF-16 units":
        pattern += "|[\U00010000-\U0010ffff]"
    return ((found.start(), found[0], 1 if found[0] == "\r\n" else 2) for found in re.finditer(pattern, text))
