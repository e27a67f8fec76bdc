import json
import random
from dataclasses import replace

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import evaluate
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.metrics import score
from pvminer_fast.annotations.predictions import Reply, prediction_row, read_replies
from pvminer_fast.annotations.splits import split_messages
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.errors import UserError
from tests.annotations.support import SHARED, answer, needs_shared, write_jsonl

BOOK = Codebook.load("pv-miner")
MONEY, SORRY = Triple("SDOH", "EconomicStability", "no money left"), Triple("SocioEmotionalBehaviour", "None", "Sorry")
MESSAGE = Message("1", "Sorry, no money left", (SORRY, MONEY))


def right_when(count, rule):
    """Messages with one triple each, and replies that have it or another."""
    messages = [Message(str(index), MESSAGE.text, (MONEY,)) for index in range(count)]
    return messages, [Reply(answer(MONEY if rule(index) else SORRY), False) for index in range(count)]


@needs_shared
def test_the_authors_scores_are_reproduced():
    case = SHARED / "cases/metrics"
    found = evaluate(case / "gold.jsonl", case / "predictions.jsonl", Codebook.load(SHARED / "data/phee/codebook.yaml"))
    for name, expected in json.loads((case / "expected.json").read_text()).items():
        assert found.metrics[name].model_dump(include=set(expected)) == pytest.approx(expected, abs=1e-4)


def test_a_case_worked_by_hand():
    lenient = answer(("SDOH", "HealthCareAccessAndQuality", "MONEY"), ("Unknown", "None", "Sorry"), SORRY)
    cut_off = answer(MONEY, SORRY)[:-9]
    found = score([MESSAGE, replace(MESSAGE, id="2")], [Reply(lenient, False), Reply(cut_off, True)], BOOK)
    assert {name: (one.precision, one.recall) for name, one in found.metrics.items()} == {
        "code": (3 / 3, 3 / 4),
        "sub_code": (1 / 2, 1 / 2),
        "span": (3 / 4, 3 / 4),
        "triple": (2 / 4, 2 / 4),
    }
    assert {name: one.f1 for name, one in found.code.per_class.items()} == {"SDOH": 1, SORRY.code: 2 / 3}
    assert (found.code.macro_f1, found.sub_code.macro_f1) == pytest.approx((5 / 6, 1 / 3))
    assert dict(found.rates) == {"valid_json": 1 / 2, "valid_labels": 3 / 4, "verbatim_spans": 3 / 4, "cut_off": 1 / 2}


def test_nothing_predicted_and_nothing_to_find_is_finite():
    found = score([replace(MESSAGE, triples=())], [Reply("", False)], BOOK)
    assert (found.triple.f1, found.triple.interval, found.rates.valid_labels) == (0, (0, 0), None)


def test_the_interval_is_the_binomial_one_and_widens_for_groups():
    messages, replies = right_when(400, lambda index: index < 200)
    assert score(messages, replies, BOOK).triple.interval == pytest.approx((0.451, 0.549), abs=0.006)
    grouped = [replace(message, group=str(index // 4)) for index, message in enumerate(messages)]
    assert score(grouped, replies, BOOK).triple.interval == pytest.approx((0.402, 0.598), abs=0.012)


def test_the_comparison_is_paired():
    messages, better = right_when(400, lambda index: index < 216)
    _, worse = right_when(400, lambda index: index < 200)
    gain = score(messages, better, BOOK, worse).against_baseline["triple"]
    assert gain.f1 == pytest.approx(0.04)
    assert gain.interval == pytest.approx((0.0208, 0.0592), abs=0.004)  # 0.04 +- 1.96 sqrt(0.04 * 0.96 / 400)


def test_the_auroc_is_the_share_of_right_and_wrong_pairs_in_order(tmp_path):
    rng, near = random.Random(0), MONEY._replace(span="no money")
    messages = [Message(str(index), MESSAGE.text, (MONEY,)) for index in range(60)]
    # Rounded for ties. Each reply repeats a triple, and has one without a confidence.
    right, wrong = ([round(rng.random() ** power, 1) for _ in messages] for power in (1, 2))
    replies = [
        Reply(answer(near, MONEY, SORRY, near), False, {MONEY: good, near: bad})
        for good, bad in zip(right, wrong, strict=True)
    ]
    gold = write_jsonl(tmp_path / "gold.jsonl", [message.as_row() for message in messages])
    found = evaluate(gold, write_jsonl(tmp_path / "a.jsonl", map(prediction_row, messages, replies, [BOOK] * 60)), BOOK)
    wins = sum((good > bad) + (good == bad) / 2 for good in right for bad in wrong)
    assert found.confidence_auroc == pytest.approx(wins / 60**2)
    for reply in (Reply(answer(MONEY, SORRY), False), Reply(answer(MONEY), False, {MONEY: 0.5})):
        assert score(messages[:1], [reply], BOOK).confidence_auroc is None


def test_replies_are_found_by_id_or_in_order_and_cut_offs_are_recognised(tmp_path):
    messages, rows = [MESSAGE, replace(MESSAGE, id="2")], [{"output": answer()}, {"output": '{"results": [{'}]
    by_id = [rows[1] | {"id": 2}, {"id": 3, "output": ""}, rows[0] | {"id": 1.0}]
    for written in (rows, by_id):
        replies = read_replies(write_jsonl(tmp_path / "a.jsonl", written), messages)
        assert replies == [Reply(answer(), False), Reply('{"results": [{', True)]


@pytest.mark.parametrize(
    ("ids", "cause"), [([1], "no prediction for 1 of 2"), ([1, 2, 2], "same `id`"), ([None], "1 rows for 2")]
)
def test_missing_or_repeated_replies_are_refused(tmp_path, ids, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": name, "output": answer()} for name in ids])
    with pytest.raises(UserError, match=cause):
        read_replies(path, [MESSAGE, replace(MESSAGE, id="2")])


def test_a_split_is_seeded_keeps_groups_whole_and_ignores_the_files_order():
    messages, shares = read_messages("sample", BOOK, group_by="patient"), {"validation": 0.1, "test": 0.2}
    splits = split_messages(messages, shares, 0)
    assert [len(part) for part in splits.values()] == [84, 12, 24]
    assert sum(len({one.group for one in part}) for part in splits.values()) == len({one.group for one in messages})
    assert {name: part[::-1] for name, part in split_messages(messages[::-1], shares, 0).items()} == splits
    assert split_messages(messages, shares, 1) != splits


def test_copies_of_a_message_stay_together_and_every_split_gets_something():
    messages = [Message(str(index), text) for index, text in enumerate(["Hi", "hi ", "Bye", "BYE", "Ok", "ok"])]
    splits = split_messages(messages, {"validation": 0.01, "test": 0.9}, 0)
    assert sorted([one.id for one in part] for part in splits.values()) == [["0", "1"], ["2", "3"], ["4", "5"]]
    with pytest.raises(UserError, match="too few"):
        split_messages(messages[:4], {"validation": 0.1, "test": 0.2}, 0)
