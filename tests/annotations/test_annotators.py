"""Several annotators: how well they agree, and what is kept where they do not. Also the folds."""

import random
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from pvminer_fast.annotations.agreement import Agreement
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import evaluate
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.splits import in_folds
from pvminer_fast.config import ReadingConfig
from pvminer_fast.errors import UserError
from tests.annotations.support import triple

BOOK = Codebook.model_validate({"codes": {"A": {"sub_codes": ["x", "y"]}, "B": None, "Unused": None}})
TEXT = "one two three four five six"


def rows_of(name, count, seed):
    rng = random.Random(seed)
    options = [triple("A", "x", "one two"), triple("A", "y", "two"), triple("B", "None", "five six")]
    chosen = (
        [one for place, one in enumerate(options) if (at >> place & 1) != (rng.random() < 0.2)] for at in range(count)
    )
    return [{"id": at, "text": TEXT, "coder": name, "annotations": own} for at, own in enumerate(chosen)]


def kappa(first, second, code):
    gave = (
        [any(one["Code"] == code for one in row["annotations"]) for row in rows]
        for rows in zip(*zip(first, second, strict=False), strict=True)
    )
    return cohen_kappa_score(*gave)


def agreement(*people):
    rows = [row for own in people for row in own]
    return Agreement.of(read_messages(rows, BOOK, reading=ReadingConfig(disagreement="union")), BOOK)


def test_kappa_is_scikit_learns_and_f1_is_that_of_one_annotator_against_the_other():
    ann, bo = rows_of("ann", 60, 0), rows_of("bo", 50, 1)
    found = agreement(ann, bo)
    assert (found.messages, found.annotators) == (50, 2)
    assert found.kappa == pytest.approx({"A": kappa(ann, bo, "A"), "B": kappa(ann, bo, "B"), "Unused": None})
    assert found.f1 == pytest.approx({name: one.f1 for name, one in evaluate(ann[:50], bo, BOOK).metrics.items()})
    assert agreement(ann) is None


def test_with_three_annotators_each_pair_counts_by_its_messages():
    people = [rows_of(name, count, count) for name, count in (("ann", 60), ("bo", 40), ("cy", 20))]
    wanted = np.average([kappa(*pair, "B") for pair in combinations(people, 2)], weights=[40, 20, 20])
    assert agreement(*people).kappa["B"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("rule", "kept"), [("majority", ["one two"]), ("union", ["one two", "four", "six"]), ("first", ["one two", "four"])]
)
def test_a_rule_settles_disagreement_and_overlapping_spans_are_one_triple(rule, kept):
    given = [("ann", "B", "one two"), ("ann", "B", "four"), ("bo", "B", "two"), ("bo", "B", "six"), ("cy", "", "")]
    rows = [{"id": "m", "text": TEXT, "annotator": name, "Code": code, "Span": span} for name, code, span in given]
    [message] = read_messages(rows, BOOK, reading=ReadingConfig(disagreement=rule))
    assert [one.span for one in message.triples] == kept
    with pytest.raises(UserError, match=r"row 3: conflicts with row 1.*data\.disagreement"):
        read_messages(rows, BOOK)


@pytest.mark.parametrize("seed", range(3))
def test_no_group_or_near_copy_is_in_two_folds_and_the_folds_are_even(seed):
    rng = random.Random(seed)
    texts = [" ".join(f"w{rng.randrange(10**6)}" for _ in range(10)) for _ in range(200)]
    texts += [f"{text} Sent from my phone" for text in texts[:5]]
    messages = [Message(str(at), text, group=f"p{rng.randrange(60)}") for at, text in enumerate(texts)]
    folds = in_folds(messages, 5, seed)
    assert len({(one.group, fold) for one, fold in zip(messages, folds, strict=True)}) == len(
        {one.group for one in messages}
    )
    assert folds[:5] == folds[200:] and sorted(Counter(folds).values())[0] >= 40
    assert in_folds(messages[::-1], 5, seed) == folds[::-1]
    with pytest.raises(UserError, match="too few to split in 5"):
        in_folds(messages[:4], 5, seed)
