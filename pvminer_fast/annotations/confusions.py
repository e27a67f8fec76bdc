"""Counts of the labels that a model gives in place of the right ones."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import all_comparable, match
from pvminer_fast.annotations.tables import FORMAT_VERSION
from pvminer_fast.annotations.triples import NO_SUB_CODE, Triple, spans_overlap
from pvminer_fast.config.schema import Section, validate
from pvminer_fast.config.yaml_text import parse_yaml
from pvminer_fast.errors import UserError
from pvminer_fast.files.storage import check_version
from pvminer_fast.files.text_files import read_text

Counts = dict[str, dict[str, NonNegativeInt]]


class Confusions(Section):
    """`code[gold][predicted]` and `sub_code[gold][predicted]`, over labels of the codebook that differ."""

    format_version: int = FORMAT_VERSION
    code: Counts = Field(default_factory=dict)
    sub_code: Counts = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, codebook: Codebook) -> Self:
        values = parse_yaml(read_text(path).expandtabs(), path)  # JSON is YAML, and this reader names the line
        if isinstance(values, dict) and isinstance(version := values.get("format_version"), int):
            check_version(path, version, FORMAT_VERSION)
        if not isinstance(values, dict) or not values.keys() <= cls.model_fields.keys():
            raise UserError(f"{path} is not a confusions file. Write one with `pvminer-fast confusions`.")
        confusions = validate(cls, values, path)
        for counts, known in zip((confusions.code, confusions.sub_code), _known_labels(codebook), strict=True):
            if not known >= {label for gold, row in counts.items() for label in (gold, *row)}:
                raise UserError(f"{path} has labels outside the codebook. Count confusions with the same codebook.")
        return confusions


def _known_labels(codebook: Codebook) -> tuple[set[str], set[str]]:
    return set(codebook.codes), {*codebook.sub_codes, NO_SUB_CODE}


def count_confusions(answers: Iterable[tuple[Sequence[Triple], Sequence[Triple]]], codebook: Codebook) -> Confusions:
    """Count over the gold and predicted triples of each message, matched by Span."""
    counts: tuple[dict[str, Counter[str]], ...] = (defaultdict(Counter), defaultdict(Counter))
    known = _known_labels(codebook)
    for answer in answers:
        gold, predicted = (all_comparable(side, codebook) for side in answer)
        for right, given in match(gold, predicted, operator.eq, lambda a, b: a.span == b.span, spans_overlap):
            for field, labels in enumerate(known):
                if right[field] != given[field] and {right[field], given[field]} <= labels:
                    counts[field][right[field]][given[field]] += 1
    code, sub_code = ({gold: dict(sorted(table[gold].items())) for gold in sorted(table)} for table in counts)
    return Confusions(code=code, sub_code=sub_code)
