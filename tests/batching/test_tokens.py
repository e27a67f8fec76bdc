import datetime
import json
import shutil
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pvminer_fast.annotations.example import Example
from pvminer_fast.batching.roles import Role, find_values, token_roles
from pvminer_fast.batching.tokens import ChatTokenizer
from tests.support.pairs import INSTRUCTION, answer
from tests.support.tiny import save_tiny_model

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
awkward_text = st.lists(
    st.sampled_from(['"', "\\", '"Code": "', "}", " ", "\n", "💊", "é", "0", "pills", ", "]) | st.text(max_size=3),
    max_size=8,
).map("".join)


@pytest.fixture(scope="module", params=["qwen2", "qwen3", "llama"])
def chat(request, tmp_path_factory):
    return ChatTokenizer.load(str(save_tiny_model(tmp_path_factory.mktemp("model"), request.param)))


def user(text):
    return ({"role": "user", "content": text},)


def as_rendered(chat, text):
    """Of the three templates, Llama's trims an answer."""
    return text.strip() if "| trim" in chat.tokenizer.chat_template else text


def whole_ids(chat, prompt):
    return chat.tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=False)


@quick
@given(awkward_text, st.lists(awkward_text, min_size=1, max_size=4))
def test_an_instruction_tokenised_once_gives_the_whole_prompts_ids(chat, ending, messages):
    prompts = [user(INSTRUCTION * 4 + ending + message) for message in messages]
    for prompt, (instruction, rest) in zip(prompts, chat.prompt_ids(prompts), strict=True):
        assert [*instruction, *rest] == whole_ids(chat, prompt)


def test_prompts_share_one_copy_of_the_instruction(chat):
    first, second = chat.prompt_ids([user(INSTRUCTION * 20 + message) for message in ("Hello", "Thanks")])
    assert first.instruction is second.instruction
    assert len(first.rest) < 60 < len(first.instruction)


@pytest.mark.parametrize("text", [" a", "\nb", "{}", "💊"])
def test_an_answer_never_merges_with_its_prompt(chat, text):
    [example] = chat.tokenize([Example("1", user("Hello"), text)])
    assert example.prompt.tolist() == whole_ids(chat, user("Hello"))
    *ids, last = example.answers[0].ids.tolist()
    assert chat.tokenizer.decode(ids) == as_rendered(chat, text)
    assert chat.tokenizer.decode(last) in ("<|im_end|>", "<|eot_id|>")


def test_bos_appears_once_or_not_at_all(chat):
    [example] = chat.tokenize([Example("1", user("Hello"), "{}")])
    ids, bos = [*example.prompt, *example.answers[0].ids], chat.tokenizer.bos_token_id
    assert ids.count(bos) == (bos is not None)


def test_training_has_the_think_block_of_a_finished_turn(chat):
    [example] = chat.tokenize([Example("1", user("Hello"), "{}")])
    finished = chat.tokenizer.apply_chat_template(
        [*user("Hello"), {"role": "assistant", "content": "{}"}], tokenize=False
    )
    assert chat.tokenizer.decode([*example.prompt, *example.answers[0].ids]) == finished.rstrip("\n")


def test_the_clock_changes_no_id_even_after_saving(tiny_llama, tmp_path):
    ChatTokenizer.load(str(tiny_llama)).tokenizer.save_pretrained(tmp_path)
    ours, saved, original = set(), set(), set()
    for year in (2025, 2031):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.datetime(year, 1, 1)
            ours.add(tuple(ChatTokenizer.load(str(tiny_llama)).tokenize([Example("1", user("Hi"), "")])[0].prompt))
            for seen, folder in ((saved, tmp_path), (original, tiny_llama)):
                tokenizer = AutoTokenizer.from_pretrained(folder)
                seen.add(
                    tuple(tokenizer.apply_chat_template(list(user("Hi")), add_generation_prompt=True)["input_ids"])
                )
    assert len(original) == 2
    assert len(ours) == 1
    assert saved == ours


def test_a_date_whose_format_is_a_variable_is_fixed_too(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% set form = '%d %b %Y' %}{{ strftime_now(format=form) }}")
    chat = ChatTokenizer.load(str(folder))
    assert chat.tokenizer.decode(chat.prompt_ids([user("Hi")])[0].rest) == "26 Jul 2024"


@quick
@given(
    st.lists(st.tuples(awkward_text, awkward_text, awkward_text), max_size=3), st.sampled_from([None, 2]), st.booleans()
)
def test_values_are_found_by_position_in_any_json(triples, indent, ensure_ascii):
    text = json.dumps(json.loads(answer(triples)), indent=indent, ensure_ascii=ensure_ascii)
    found = [(role, json.loads(f'"{text[start:stop]}"')) for role, start, stop in find_values(text)]
    assert found == [(role, value) for triple in triples for role, value in zip(Role, triple, strict=True) if value]


def assert_as_if_tokenised_whole(chat, texts):
    [example] = chat.tokenize([Example("1", user("Hi"), texts[0], tuple(texts[1:]))])
    for text, (ids, roles) in zip((as_rendered(chat, text) for text in texts), example.answers, strict=True):
        whole = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ids.tolist() == [*whole["input_ids"], chat.end_of_turn]
        values = find_values(text)
        overlapped = [
            {role for role, a, b in values if a < stop and start < b} for start, stop in whole["offset_mapping"]
        ]
        assert roles.tolist() == [*map(sum, overlapped), 0]


@quick
@given(st.lists(st.tuples(awkward_text, awkward_text, awkward_text), max_size=3), awkward_text)
def test_answers_that_share_triples_get_the_ids_and_roles_of_their_whole_text(chat, triples, tail):
    assert_as_if_tokenised_whole(chat, [answer(triples), answer(triples[::-1][1:]), answer(triples) + tail, tail])


def test_answers_stay_whole_where_a_token_can_span_their_pieces(tiny_qwen, tmp_path):
    folder, text = shutil.copytree(tiny_qwen, tmp_path / "model"), answer([("A", "b", "c"), ("A", "b", "d")])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(['"}, {"'])
    tokenizer.save_pretrained(folder)
    assert_as_if_tokenised_whole(ChatTokenizer.load(str(folder)), [text])


def test_a_token_has_the_role_of_every_value_that_it_overlaps():
    text = '{"Code":"AB","Span":"C"}'
    offsets = [(0, 9), (9, 10), (10, 22), (22, 24)]
    assert token_roles(find_values(text), offsets).tolist() == [0, Role.CODE, Role.CODE | Role.SPAN, 0]


def test_roles_and_codes_of_a_real_answer(chat):
    [example] = chat.tokenize([Example("1", user("Hi"), answer([("SDOH", "salutation", "SDOH  💊 Code")]))])
    ids, roles = example.answers[0]
    assert example.codes == {"SDOH"}
    assert [chat.tokenizer.decode(ids[roles == role]) for role in Role] == ["SDOH", "salutation", "SDOH  💊 Code"]
