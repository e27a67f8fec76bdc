"""How well annotators agree, on the messages that several of them labelled."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Self

import numpy as np
from pydantic import BaseModel

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.matching import all_comparable
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.scores import METRICS
from pvminer_fast.annotations.sections import side_by_side
from pvminer_fast.annotations.tallies import f1, limits, tally


class Agreement(BaseModel):
    messages: int
    annotators: int
    f1: dict[str, float | None]  # by metric, of one annotator against another; null where it does not apply
    kappa: dict[str, float | None]  # by Code; null where nobody gave it, or everybody always did

    @classmethod
    def of(cls, messages: Sequence[Message], codebook: Codebook) -> Self | None:
        """With more than two annotators, kappa is the mean of each pair's, weighted by the messages that they share."""
        if not (shared := [message for message in messages if message.versions]):
            return None
        tallies = np.zeros((len(METRICS), 3))
        gave: dict[tuple[str, str], list[list[list[bool]]]] = defaultdict(list)  # [messages, the two, Codes]
        for message in shared:
            for (one, first), (other, second) in combinations(sorted(message.versions, key=lambda each: each[0]), 2):
                for answers in side_by_side(message.text, first, second):
                    tallies += tally(
                        all_comparable(answers[0], codebook), all_comparable(answers[1], codebook), codebook
                    )
                    codes = [{triple.code for triple in answer} for answer in answers]
                    gave[one, other].append([[code in own for code in codebook.codes] for own in codes])
        kappas = np.ma.stack([_kappa(np.array(table)) for table in gave.values()])
        mean = np.ma.average(kappas, 0, [len(table) for table in gave.values()])
        left_out, _ = limits([mark.triple for one in shared for _, marks in one.versions for mark in marks], codebook)
        return cls(
            messages=len(shared),
            annotators=len({name for pair in gave for name in pair}),
            f1={name: None if name in left_out else value for name, value in zip(METRICS, f1(tallies), strict=True)},
            kappa=dict(zip(codebook.codes, mean.tolist(), strict=True)),
        )


def _kappa(gave: np.ndarray) -> np.ma.MaskedArray:
    """Cohen's, for each Code."""
    first, second = gave.mean(0)
    by_chance = first * (1 - second) + second * (1 - first)
    return 1 - np.ma.divide((gave[:, 0] != gave[:, 1]).mean(0), by_chance)
