"""Edits that make a chat template give the same prompt on any day and any server. They are saved with the result."""

import json
import re
from datetime import date

from pvminer_fast.annotations.example import THINK_END, THINK_START

TEMPLATE_DATE = date(2024, 7, 26)  # the one that Llama 3's template falls back on
_FIXED_CLOCK = (
    "{%- macro strftime_now(format) %}{{- format"
    + "".join(f" | replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in [*"aAbBdmyYHIMSp", "-d", "-m"])
    + " }}{%- endmacro %}"
)
_NO_THINKING = "{%- set enable_thinking = false %}"
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # gpt-oss answers at once after it
THOUGHT_START, THOUGHT_END = "<|channel>thought", "<channel|>"  # Gemma 4's think block
_CLOSING = "{#- An empty think block, as in training. #}"


def pin_date(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template = re.sub(call, lambda found: json.dumps(TEMPLATE_DATE.strftime(found[2])), template)
    if re.search(r"strftime_now\s*\(", template) and _FIXED_CLOCK not in template:
        template = _FIXED_CLOCK + template  # for a format that is computed
    return template


def switch_thinking_off(template: str) -> str:
    """Where the template has a switch for it."""
    return _NO_THINKING + template if "enable_thinking" in template and _NO_THINKING not in template else template


def leaves_think_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_START)


def close_thinking(template: str, prompt: str, opening: str) -> str:
    """Make the generation prompt end with a closed, empty think block, if the template has any use for one.

    `prompt` is what it gives now, and `opening` what it puts between that and a finished answer.
    """
    if THINK_END in opening or opening == _FINAL_CHANNEL:
        closing = opening
    elif leaves_think_open(prompt):
        closing = "\n" * prompt.endswith(THINK_START) + f"\n{THINK_END}\n\n"
    else:
        return template
    return template + _CLOSING + "{%- if add_generation_prompt %}{{- " + json.dumps(closing) + " }}{%- endif %}"


def restore_thinking(template: str) -> str:
    """Undo `switch_thinking_off` and `close_thinking`."""
    return template.replace(_NO_THINKING, "").partition(_CLOSING)[0]
