"""The trainer's examples, from ready-made pairs or from annotated messages."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from pvminer_fast.annotations.blocks import Blocks, in_blocks
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import Message, messages_from
from pvminer_fast.annotations.pairs import PairBuilder
from pvminer_fast.annotations.prompts import Chat, Prompter, with_system
from pvminer_fast.annotations.tables import Row, fold, read_rows
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.config import Config

_ROLES = ("system", "user", "assistant", "tool", "ipython")  # chat templates leave out a turn of another, unannounced
_TURNS_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")

_HeldChat = tuple[tuple[str, Blocks], ...]  # each turn's role and content


def holds_pairs(row: Row) -> bool:
    return "chosen" in row or "rejected" in row


def prompter_for(config: Config) -> Prompter:
    return Prompter(Codebook.load(config.data.codebook), config.data.template, config.data.system)


def read_examples(path: Path, config: Config) -> Iterable[Example]:
    """Check every row now, and yield the examples once, rendering each prompt only when it is asked for."""
    rows = read_rows(path)
    first = next(rows)
    rows = chain([first], rows)
    if holds_pairs(first):
        return _from_pairs(rows, config)
    prompter = prompter_for(config)
    return _from_messages(messages_from(rows, prompter.codebook), prompter, config)


def _from_messages(messages: list[Message], prompter: Prompter, config: Config) -> Iterator[Example]:
    kinds = config.pairs.kinds if config.objective.uses_pairs else ()
    builder = PairBuilder(prompter.codebook, kinds=kinds, seed=config.seed)
    for message in messages:
        rejected = tuple(builder.rejected(message).values())
        yield Example(message.place, prompter.chat(message), serialise(message.triples), rejected)


def _from_pairs(rows: Iterable[Row], config: Config) -> Iterator[Example]:
    examples: dict[tuple[_HeldChat, str], tuple[str, list[str]]] = {}  # to the example's id and rejected answers
    for row in rows:
        prompt, chosen = _read_side(row, "chosen")
        held = tuple((turn["role"], in_blocks(turn["content"])) for turn in prompt)
        _, others = examples.setdefault((held, chosen), (row.name("id") or f"row {row.number}", []))
        if config.objective.uses_pairs:
            other_prompt, rejected = _read_side(row, "rejected")
            if other_prompt != prompt:
                raise row.error("`chosen` and `rejected` must answer the same prompt.")
            if rejected == chosen:
                raise row.error("`chosen` and `rejected` are the same. Remove the row.")
            others.append(rejected)
    return (
        Example(name, with_system(_as_chat(held), config.data.system), chosen, tuple(others))
        for (held, chosen), (name, others) in examples.items()
    )


def _as_chat(held: _HeldChat) -> Chat:
    return tuple({"role": role, "content": "".join(blocks)} for role, blocks in held)


def _read_side(row: Row, column: str) -> tuple[Chat, str]:
    """The prompt and one answer. In TRL's lists the answer is the last turn, and the prompt may stand before it."""
    turns = _read_turns(row, column, "assistant")
    if not turns or turns[-1]["role"] != "assistant":
        raise row.error(f"`{column}` must hold the assistant's answer. Pairs need `prompt`, `chosen` and `rejected`.")
    # Some sets repeat the prompt, as a string, beside whole conversations.
    whole = len(turns) > 1 and not isinstance(row["prompt"], list)
    prompt = turns[:-1] if whole else (*_read_turns(row, "prompt", "user"), *turns[:-1])
    if not prompt or prompt[-1]["role"] == "assistant":
        raise row.error("`prompt` must end with the user's turn. Pairs need `prompt`, `chosen` and `rejected`.")
    return prompt, turns[-1]["content"]


def _read_turns(row: Row, column: str, role: str) -> Chat:
    if not isinstance(row[column], list):
        text = row.text(column)
        if _TURNS_AS_TEXT.match(text) and row.path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx"):
            raise row.error(f"`{column}` holds a list of turns as text. Save such pairs as JSON Lines or Parquet.")
        return ({"role": role, "content": text},) if text else ()
    turns = [row.inner(turn, f"each turn of `{column}`") for turn in row[column]]
    if any(turn["content"] is None or fold(turn.text("role")) not in _ROLES for turn in turns):
        raise row.error(f"each turn of `{column}` needs `content` and a `role`, one of {', '.join(_ROLES)}.")
    return tuple({"role": fold(turn.text("role")), "content": turn.text("content")} for turn in turns)
