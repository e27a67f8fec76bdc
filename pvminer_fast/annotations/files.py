"""The stages that need no model, from file to file. Each is also a command."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import Confusions, count_confusions
from pvminer_fast.annotations.messages import AS_USUAL, read_messages
from pvminer_fast.annotations.metrics import in_sections, score
from pvminer_fast.annotations.outputs import check_output, write_rows
from pvminer_fast.annotations.pairs import KINDS, PairBuilder
from pvminer_fast.annotations.predictions import read_replies
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.scores import Evaluation
from pvminer_fast.annotations.tables import Columns, Data, read_rows
from pvminer_fast.annotations.triples import parse_output
from pvminer_fast.annotations.windows import in_windows
from pvminer_fast.config import ReadingConfig
from pvminer_fast.errors import UserError
from pvminer_fast.files.writing import write_text

log = logging.getLogger(__name__)


def evaluate(
    gold: Data,
    predictions: Data,
    codebook: Codebook | None = None,
    *,
    baseline: Data | None = None,
    group_by: str | None = None,
    reading: ReadingConfig = AS_USUAL,
) -> Evaluation:
    """Score predictions, alone or against a baseline's. Gold labels outside the codebook are counted, not refused."""
    if codebook is None:
        gold, predictions = (list(data) if isinstance(data, Iterator) else data for data in (gold, predictions))
        codebook = _codebook_for(gold, predictions, reading)
    messages = read_messages(gold, codebook, group_by=group_by, strict=False, reading=reading)
    others = None if baseline is None else read_replies(baseline, messages, codebook, reading=reading)
    return score(messages, read_replies(predictions, messages, codebook, reading=reading), codebook, others)


def _codebook_for(gold: Data, predictions: Data, reading: ReadingConfig) -> Codebook:
    """`pv-miner`, unless the gold plainly has another: under that one, all its labels would be ignored."""
    ours = Codebook.load("pv-miner")
    messages = read_messages(gold, ours, strict=False, reading=reading)
    triples = [triple for message in messages for triple in message.triples]
    if 2 * sum(triple.code in ours.codes for triple in triples) >= len(triples):
        return ours
    log.warning("No codebook is given, so the labels are those of the gold and the predictions.")
    unknown = {
        (item.get("Code"), item.get("Sub-code"))
        for row in read_rows(predictions, Columns(reading.columns, optional=True))
        for item in (row["triples"] if isinstance(row["triples"], list) else ())
        if isinstance(item, dict) and {"unknown_code", "wrong_sub_code"} & {*(item.get("problems") or ())}
    }
    predicted = (
        triple
        for reply in read_replies(predictions, messages, ours, reading=reading)
        for triple in parse_output(reply.output).triples
    )
    return Codebook.of([*triples, *(triple for triple in predicted if triple[:2] not in unknown)])


def write_confusions(gold: Path, predictions: Path, codebook: Codebook, output: Path) -> Confusions:
    check_output(output, "sub_code", [gold, predictions])
    messages = read_messages(gold, codebook)
    messages, replies = in_sections(messages, read_replies(predictions, messages, codebook))
    answers = ((one.triples, parse_output(reply.output).triples) for one, reply in zip(messages, replies, strict=True))
    confusions = count_confusions(answers, codebook)
    write_text(output, confusions.model_dump_json(indent=1) + "\n")
    return confusions


def write_pairs(
    data: Path,
    prompter: Prompter,
    output: Path,
    *,
    confusions: Path | None = None,
    kinds: Collection[str] = KINDS,
    seed: int = 0,
) -> Counter[str]:
    """Write a row for each rejected answer, and return how many there are of each kind."""
    check_output(output, "rejected", [data, confusions])
    if unknown := set(kinds) - set(KINDS):
        raise UserError(f"`{unknown.pop()}` is not a kind of pair. Use {', '.join(KINDS)}.")
    codebook = prompter.codebook
    builder = PairBuilder(codebook, Confusions.load(confusions, codebook) if confusions else None, kinds, seed)
    reading, counts = ReadingConfig(window=prompter.window), Counter[str]()
    messages = read_messages(data, codebook, reading=reading, context=prompter.context)

    def rows() -> Iterator[dict[str, Any]]:
        for message in in_windows(messages, prompter.window):
            for row in builder.rows(message, prompter):
                counts[row["kind"]] += 1
                yield row
        if not counts:
            raise UserError(f"No message of {data} allows a pair of these kinds: {', '.join(kinds)}. Allow more.")

    write_rows(output, rows())
    return counts
