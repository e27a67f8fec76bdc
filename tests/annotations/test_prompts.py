import json
import os

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from tests.annotations.support import write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")


def load(tmp_path, text):
    (tmp_path / "book.yaml").write_text(text, "utf-8")
    return Codebook.load(tmp_path / "book.yaml")


def examples(path, *overrides):
    return list(read_examples(path, load_config("demo", overrides)))


def test_short_forms_of_a_codebook(tmp_path):
    book = load(tmp_path, "codes:\n  A: Only a description.\n  B:\n  C: {direction: yes, sub_codes: [x, 2, y: Why.]}\n")
    assert [book.sub_codes_of(code) for code in "ABC"] == [["None"], ["None"], ["x", "2", "y"]]
    assert [book.codes_for(direction) for direction in ("Y", "N", None)] == [[*"ABC"], [*"AB"], [*"ABC"]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("codes: {A: {subcodes: [x]}}", "Did you mean `sub_codes`"),
        ("codes: {null: a}", "in quotes"),
        ("codes: {A: {sub_codes: [x, [y]]}}", "no list inside"),
        ("{version: 2, labels: {}}", "format version 2"),
        ("codes: {A: {direction: both}}", "Y or N"),
        ("codes: {Sub code: a, sub_code: b}", "differ only in case"),
        ("task:\u00a0a\ncodes: [A]", "no-break spaces"),
        ("codes: {}", "at least 1"),
        ("codes: !!python/object/apply:os.getcwd []", "Mend the YAML"),
    ],
)
def test_a_bad_codebook_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, text)


def test_names_stay_as_they_were_typed(tmp_path):
    names = ["Yes", "No", "off", "1.10", "1.1", "010", "8", "1_0", "12:30", "2027-01-02", "="]
    assert load(tmp_path, "codes:\n  A:\n    sub_codes:" + "".join(f"\n    - {one}" for one in names)).sub_codes == (
        *names,
    )


def test_a_label_matches_however_its_accent_is_stored(tmp_path):
    assert load(tmp_path, "codes: [Caf\u00e9]").respell(Triple("cafe\u0301", "", "a")) == ("Caf\u00e9", "None", "a")


def test_the_prompt_names_every_label_and_puts_what_varies_last():
    prompts = [Prompter(BOOK).user_turn(Message("", "{{ 1 }} hi", direction=direction)) for direction in "YN"]
    instruction = os.path.commonprefix(prompts)  # noqa: RUF071
    assert [prompt.removeprefix(instruction) for prompt in prompts] == [f"{d}\nMessage:\n{{{{ 1 }}}} hi" for d in "YN"]
    assert all(label in instruction for label in (*BOOK.codes, *BOOK.sub_codes, "PartnershipProvider (Y only)"))


def test_a_template_is_a_file_or_its_own_text(tmp_path):
    source = "{{ codebook.codes | length }} {{ direction }}: {{ text }}"
    (tmp_path / "prompt.txt").write_text(source + "\n", encoding="utf-8-sig")
    for template in (source, str(tmp_path / "prompt.txt")):
        chat = Prompter(BOOK, template, "Be brief.").chat(Message("", "hi", direction="Y"))
        assert chat == ({"role": "system", "content": "Be brief."}, {"role": "user", "content": "8 Y: hi"})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("Label {text}", "leaves out the message"),
        ("{{ message }}", "leaves out the message"),
        ("{{ text", "line 1"),
        ("{{ text.__class__.__mro__ }}", "unsafe"),
        ("{{ codebook.load('pv-miner') }}{{ text }}", "no attribute 'load'"),
        ("{{ 1 / 0 }}{{ text }}", "division by zero"),
        pytest.param("{{ " + "(" * 999, "nested too deeply", id="nesting"),
        pytest.param("{{ " + "9" * 5000 + " }}", "too long", id="number"),
        ("absent.jinja", "No such file"),
    ],
)
def test_a_bad_template_is_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        Prompter(BOOK, template)


def test_pairs_with_one_prompt_and_chosen_answer_form_an_example_and_stay_as_written(tmp_path):
    user, chosen = {"role": "user", "content": "q"}, {"role": "assistant", "content": ' {"a":  1}\n'}
    rows = [
        {"prompt": "q", "chosen": chosen["content"], "rejected": "one "},
        {"prompt": "other", "chosen": "x", "rejected": "y", "id": 5},
        {"prompt": [user], "chosen": [chosen], "rejected": [{"content": "two", "role": "Assistant "}]},
        {"chosen": [user, chosen], "rejected": [user, {"role": "assistant", "content": "three"}]},
    ]
    first, second = examples(write_jsonl(tmp_path / "a.jsonl", rows), "data.system=Be brief.")
    assert (first.id, first.chosen, first.rejected) == ("row 1", chosen["content"], ("one ", "two", "three"))
    assert first.prompt == ({"role": "system", "content": "Be brief."}, user)
    assert (second.id, second.rejected) == ("5", ("y",))


@pytest.mark.parametrize("spelt", [str, json.dumps])
def test_turns_flattened_into_a_spreadsheet_are_not_trained_as_text(tmp_path, spelt):
    lines = [["prompt", "chosen", "rejected"], [spelt([{"role": "user", "content": "q"}]), "a", "b"]]
    with pytest.raises(UserError, match="row 2: `prompt` holds a list of turns as text"):
        examples(write_csv(tmp_path / "a.csv", lines))


def test_annotated_messages_get_rejected_answers_only_for_preference_training():
    assert {len(one.rejected) for one in examples("sample", "objective.name=sft")} == {0}
    assert {len(one.rejected) for one in examples("sample", "pairs.kinds=[missing]")} == {0, 1}
    assert {len(one.rejected) for one in examples("sample")} == {1, 2, 3}
