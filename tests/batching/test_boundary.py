"""Where a prompt ends and its answer begins, with tokenizers and templates that make it easy to get wrong."""

import shutil

import pytest
from transformers import AutoTokenizer

from pvminer_fast.annotations.example import Example
from pvminer_fast.batching.tokens import ChatTokenizer
from tests.support.tiny import LLAMA, QWEN2

PROMPT = ({"role": "user", "content": "Hello"},)
STARTS = [" ", "\n", "{", "💊"]


def changed(model, folder, tokens=(), **settings):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(model, folder / "model"), **settings)
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder / "model")
    return ChatTokenizer.load(str(folder / "model"))


def test_a_token_that_could_span_the_boundary_is_not_used(tiny_qwen, tmp_path):
    chat = changed(tiny_qwen, tmp_path, [f"\n{start}" for start in STARTS])
    text = chat.tokenizer.apply_chat_template(list(PROMPT), add_generation_prompt=True, tokenize=False)
    alone = chat.tokenizer.encode(text)
    for answer in (f"{start}a" for start in STARTS):
        assert chat.tokenizer.encode(text + answer)[: len(alone)] != alone
        [example], [predicted] = chat.tokenize([Example("1", PROMPT, answer)]), chat.prompt_ids([PROMPT])
        assert example.prompt.tolist() == [*predicted.instruction, *predicted.rest] == alone
        assert chat.tokenizer.decode(example.answers[0].ids) == f"{answer}<|im_end|>"


# Llama 3.2 reads the clock only where it can, and Qwen2.5 supplies a system message.
LLAMA_3_2 = (
    "{%- if not date_string is defined %}{%- if strftime_now is defined %}"
    '{%- set date_string = strftime_now("%d %b %Y") %}{%- else %}{%- set date_string = "26 Jul 2024" %}'
    "{%- endif %}{%- endif %}" + LLAMA.replace("strftime_now('%d %b %Y')", "date_string")
)
QWEN_2_5 = "{% if messages[0].role != 'system' %}<|im_start|>system\nYou help.<|im_end|>\n{% endif %}" + QWEN2


@pytest.mark.parametrize(
    ("model", "template"), [("tiny_llama", LLAMA_3_2), ("tiny_qwen", QWEN_2_5)], ids=["llama", "qwen"]
)
def test_an_example_is_the_templates_finished_conversation(request, tmp_path, model, template):
    chat = changed(request.getfixturevalue(model), tmp_path, chat_template=template)
    [example] = chat.tokenize([Example("1", PROMPT, "{}")])
    turns = [*PROMPT, {"role": "assistant", "content": "{}"}]
    wanted = chat.tokenizer.apply_chat_template(
        turns, chat_template=template, date_string="26 Jul 2024", tokenize=False
    )
    assert chat.tokenizer.decode([*example.prompt, *example.answers[0].ids]) == wanted.rstrip("\n")
