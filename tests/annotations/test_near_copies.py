import random
from dataclasses import replace
from hashlib import sha256

import pytest

from pvminer_fast.annotations.blocks import in_blocks
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.splits import split_messages
from pvminer_fast.config import load_config
from pvminer_fast.pipeline.check import check
from tests.annotations.support import answer, triple, write_jsonl

SAMPLE = read_messages("sample", Codebook.load("pv-miner"), group_by="patient")
LOOSE = [replace(one, group="") for one in SAMPLE]
LONG = [one for one in LOOSE if len(one.text.split()) >= 16]
SHARES = {"validation": 0.1, "test": 0.2}
FOOTER = " This note is private and meant for its addressee alone, so please delete it if it reached you by mistake."
INSTRUCTION = "\n".join(f"Rule {number}: label what the writer says." for number in range(40))


def twins(messages, edit=lambda text: text + "\nSent from my phone"):
    return [replace(one, id=f"{one.id}+", place=f"{one.id}+", text=edit(one.text)) for one in messages]


def sides(messages, seed=0):
    return {one.id: name for name, part in split_messages(messages, SHARES, seed).items() for one in part}


def by_hash(messages):
    """Where each message goes if none is tied to another."""
    order = sorted(messages, key=lambda one: sha256(f"0/{one.wording}".encode()).digest())
    held_out = ["validation"] * (len(order) // 10) + ["test"] * (len(order) // 5)
    return {one.id: (held_out[at:] or ["train"])[0] for at, one in enumerate(order)}


def retype(text):
    words = text.split()
    return " ".join([*words[:7], "teh", *words[8:]])


@pytest.mark.parametrize(
    ("originals", "edit"),
    [
        (LOOSE, lambda text: text + " Sent from my phone"),
        (LOOSE, lambda text: text + FOOTER),
        (LOOSE, lambda text: text.replace(".", "!").upper()),
        (LONG, lambda text: "Sending this again: " + text),
        (LONG, retype),
    ],
    ids=["signature", "footer", "punctuation", "opening", "typo"],
)
def test_near_copies_stay_in_one_split_in_any_order(notices, originals, edit):
    messages = originals + twins(originals, edit)
    found = sides(messages)
    assert [one.id for one in originals if found[one.id] != found[f"{one.id}+"]] == []
    assert list(found.values()).count("test") == pytest.approx(len(messages) / 5, abs=1)
    (notice,) = notices.messages
    assert "near copies" in notice
    assert sides(random.Random(0).sample(messages, len(messages))) == found


def test_near_copies_are_found_inside_a_long_prompt():
    messages = [
        Message(one.id, "", query_blocks=in_blocks(f"{INSTRUCTION}\n{one.text}\nAnswer in JSON."))
        for one in LONG + twins(LONG)
    ]
    found = sides(messages)
    assert all(found[one.id] == found[f"{one.id}+"] for one in LONG)
    assert list(found.values()).count("test") == pytest.approx(len(messages) / 5, abs=1)


@pytest.mark.parametrize(
    "messages",
    [
        LOOSE,
        twins(LOOSE, lambda text: text + FOOTER * 3),
        [Message(str(number), f"Please send refill {number} to my usual pharmacy today") for number in range(30)],
    ],
    ids=["sample", "one footer", "one form"],
)
def test_without_near_copies_nothing_moves(notices, messages):
    assert sides(messages) == by_hash(messages)
    assert not notices.messages


def test_near_copies_join_groups_but_a_short_phrase_does_not():
    copies = [replace(one, group=f"new {one.id}") for one in twins(LONG[::8])]
    thanks = [Message(f"thanks {one.id}", "Thank you so much!", group=one.group) for one in SAMPLE[::3]]
    found = sides(messages := SAMPLE + copies + thanks)
    assert all(found[one.id] == found[one.id[:-1]] for one in copies)
    assert len({(one.group, found[one.id]) for one in messages}) == len({one.group for one in messages})
    assert {found[one.id] for one in thanks} == {"train", "validation", "test"}


def test_copies_that_tie_most_groups_together_leave_the_groups_as_they_are(notices):
    messages = [replace(one, group=str(at // 2)) for at, one in enumerate(LONG)]
    chained = [replace(one, group=str(at // 2 + 1)) for at, one in enumerate(twins(LONG))]
    unrelated = [replace(one, text=one.id) for one in chained]
    assert sides(messages + chained) == sides(messages + unrelated)
    (notice,) = notices.messages
    assert "cannot" in notice


def warnings(model, folder, **splits):
    paths = [f"data.{name}={write_jsonl(folder / f'{name}.jsonl', rows)}" for name, rows in splits.items()]
    return check(
        load_config("demo", [f"model={model}", "objective.name=dpo", "data.template='{{ text }}'", *paths])
    ).warnings


def test_check_counts_near_copies_across_given_splits(tiny_qwen, tmp_path):
    test = [*twins(LONG[:2]), LONG[2], *LONG[20:23]]
    found = warnings(tiny_qwen, tmp_path, train=map(Message.as_row, LONG[:20]), test=map(Message.as_row, test))
    assert found[:2] == [
        f"1 message(s) of test also stand in train: {LONG[2].id}.",
        f"2 message(s) of test have a near copy in train: {LONG[0].id}+; {LONG[1].id}+.",
    ]


def test_check_names_one_text_with_two_sets_of_labels(tiny_qwen, tmp_path):
    labels = [("salutation", "N", "Hi"), ("salutation", "N", "hi"), ("signoff", "N", "Hi"), ("signoff", None, "Hi")]
    rows = [
        {"id": name, "text": text, "TO_PAT_YN": to, "annotations": [triple("PartnershipPatient", sub_code, text)]}
        for name, (sub_code, to, text) in zip("abcd", labels, strict=True)
    ]
    found = [warnings(tiny_qwen, tmp_path, train=own) for own in (rows, rows[:2] + rows[3:])]
    assert [[line for line in lines if "conflict" in line] for lines in found] == [
        ["1 text(s) of train have conflicting labels: a against c."],
        [],
    ]


@pytest.mark.parametrize(("chosen", "warned"), [("Paris.", False), (answer(("SDOH", "EconomicStability", "?")), True)])
def test_only_pairs_with_triples_are_warned_of_unused_labels(tiny_qwen, tmp_path, chosen, warned):
    rows = [{"prompt": "Where?", "chosen": one, "rejected": "Rome."} for one in (chosen, "In Paris.")]
    assert ["never occur" in line for line in warnings(tiny_qwen, tmp_path, train=rows)] == [True] * warned
