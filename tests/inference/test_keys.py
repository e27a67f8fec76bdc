"""Keys are stored, so they must stay the plain digest that earlier releases wrote."""

import json
import pickle

import jinja2
import pytest
import xxhash

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter, describe_labels
from pvminer_fast.inference.keys import Keys

BOOK = Codebook.load("pv-miner")
TEXTS = ["plain", ' "quoted" \\ "}]] ', "\U0001f60a caf\xe9\n\ttwo <lines>", "\ude0a half \ud83d", "\x00text\x00", ""]
TEMPLATES = [
    None,
    "{{ text }}",
    '\U0001f60a "{{ direction }}" {{ text }} and again {{ text }}"}]]',
    "{{ labels }} {{ text | upper }}",
    "{{ text }} has {{ text | length }} characters",
    "{% filter upper %}a {{ text }}{% endfilter %}",
    "{% autoescape true %}{{ text }}{% endautoescape %}",
    "{% if direction == 'Y' %}To {{ text }}{% elif direction %}{{ text }} from{% else %}nothing{% endif %}",
    "{% if 'a' in text %}A{% endif %}{{ text }}",
    "{% set copy = text %}{{ copy[:3] }}{{ text }}",
]


@pytest.mark.parametrize("system", [None, 'Be "brief" \U0001f60a"}]]'])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_key_is_the_digest_of_the_identity_and_the_whole_chat(template, system):
    prompter, identity = Prompter(BOOK, template, system), '["m\xe9", 1]'
    plain = jinja2.Template(prompter.source, trim_blocks=True, lstrip_blocks=True)
    fixed = {"labels": describe_labels(BOOK), "codebook": BOOK.model_dump() | {"has_directions": True}}
    turns = {
        Message("", text, direction=direction): plain.render(fixed, text=text.strip(), direction=direction or "")
        for text in TEXTS
        for direction in ("Y", "N", None)
    }
    turns[Message("", "own", query_blocks=('An "own" ', "prompt"))] = 'An "own" prompt'
    keys, copy = Keys(identity, prompter, constrained=False), pickle.loads(pickle.dumps(prompter))
    for message, turn in turns.items():
        chat = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": turn}]
        assert keys.of(message) == xxhash.xxh3_128_hexdigest(json.dumps([identity, chat]).encode())
        assert list(copy.chat(message)) == chat
