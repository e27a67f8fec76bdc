"""One row of ready-made pairs, in any of the common layouts, as a prompt and its answers. docs/pairs.md lists them."""

import json
import os
import re
from typing import Any, NamedTuple

from pvminer_fast.annotations.example import AnswerTurn, Chat, Turn
from pvminer_fast.annotations.tables import Row, fold

_PROMPTS = ("prompt", "messages", "conversations", "question", "instruction", "query", "input")  # the first one counts
_CHOSEN, _REJECTED = ("chosen", "chosen_response", "response"), ("rejected", "rejected_response")
_NOT_READ = ("chat_template_kwargs", "documents", "images", "image", "videos", "audios", "rejected_messages")
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
}
_FIELDS = {"from": "role", "value": "content"}  # ShareGPT's names
_TURNS_AS_TEXT = re.compile(
    r"""\[?\s*\{\s*["'](role|content|from)["']\s*:.*["'](role|content|value)["']\s*:""", re.DOTALL
)
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
_NEEDS = "Pairs need `prompt`, `chosen` and `rejected`."


class Conversation(NamedTuple):
    prompt: Chat
    chosen: AnswerTurn  # empty where the cell is blank
    rejected: AnswerTurn | None  # None if it was not asked for
    tools: tuple[dict[str, Any], ...]


def holds_pairs(row: Row) -> bool:
    chat = ("messages" in row or "conversations" in row) and "text" not in row and "query" not in row
    return chat or any(column in row for column in ("chosen", "chosen_response", *_REJECTED))


def read_conversation(row: Row, *, with_rejected: bool) -> Conversation:
    for column in _NOT_READ:
        if row[column]:
            raise row.error(f"`{column}` cannot be trained on. Remove the column.")
    given = _read_prompt(row)
    chosen, rejected = _column(row, _CHOSEN), _column(row, _REJECTED)
    if chosen is None and given and given[-1]["role"] == "assistant":  # the conversation ends with the chosen answer
        given, sides = given[:-1], [given[-1:]]
    else:
        sides = [_read_turns(row, chosen or "chosen", "assistant")]
    if with_rejected:
        sides.append(_read_turns(row, rejected or "rejected", "assistant"))
    if not given and all(side and str(side[0].get("content")).startswith(_HUMAN) for side in sides):
        given, sides = _split_transcripts([side[0]["content"] for side in sides])
    prompts, answers = zip(*(_split_side(row, given, side) for side in sides), strict=True)
    if prompts[0] != prompts[-1] and all(answers):
        raise row.error("`chosen` and `rejected` must answer the same prompt.")
    prompt = prompts[0] if answers[0] else prompts[-1]
    if any(answers) and (not prompt or prompt[-1]["role"] in ("assistant", "system")):
        raise row.error(f"`prompt` must end with the user's turn. {_NEEDS}")
    return Conversation(_under_system(row, prompt), answers[0], answers[1] if with_rejected else None, _read_tools(row))


def _column(row: Row, names: tuple[str, ...]) -> str | None:
    """The first that is filled, as a table of several layouts leaves the others blank; else the first that is there."""
    there = [name for name in names if name in row]
    return next((name for name in there if row[name] not in (None, "")), next(iter(there), None))


def _read_prompt(row: Row) -> Chat:
    column = _column(row, _PROMPTS)
    turns = _read_turns(row, column, "user") if column else ()
    if turns and not isinstance(row[column or ""], list):
        text = turns[0]["content"]
        if text.startswith(_HUMAN) and text.rstrip().endswith(_ASSISTANT):
            return _transcript(text.rstrip().removesuffix(_ASSISTANT))
        if column == "instruction" and row.text("input").strip():
            turns = ({"role": "user", "content": f"{text}\n{row.text('input')}"},)
    history = row.parsed("history") if row["history"] else []
    if not isinstance(history, list) or not all(
        isinstance(one, list) and [*map(type, one)] == [str, str] for one in history
    ):
        raise row.error("`history` must be a list of [question, answer].")
    earlier = (
        {"role": role, "content": text}
        for one in history
        for role, text in zip(("user", "assistant"), one, strict=True)
    )
    return (*earlier, *turns)


def _transcript(text: str) -> Chat:
    """hh-rlhf writes a conversation as one string."""
    _, *parts = re.split(f"({_HUMAN}|{_ASSISTANT})", text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return tuple({"role": "user" if mark == _HUMAN else "assistant", "content": said.strip()} for mark, said in turns)


def _split_transcripts(texts: list[str]) -> tuple[Chat, list[Chat]]:
    prompt, found, _ = os.path.commonprefix(texts).rpartition(_ASSISTANT)  # noqa: RUF071
    answers = (text[len(prompt + found) :].strip() for text in texts)
    return _transcript(prompt), [({"role": "assistant", "content": answer},) for answer in answers]


def _split_side(row: Row, given: Chat, side: Chat) -> tuple[Chat, AnswerTurn]:
    """In TRL's lists the answer is the last turn, and the prompt may stand before it."""
    if not side:
        return given, ""
    if side[-1]["role"] != "assistant":
        raise row.error(f"`chosen` and `rejected` must each end with the assistant's answer. {_NEEDS}")
    # Some sets repeat the prompt, or the whole chosen conversation, beside whole conversations.
    whole = len(side) > 1 and (side[: len(given)] == given or not isinstance(row["prompt"], list))
    prompt, answer = side[:-1] if whole else (*given, *side[:-1]), side[-1]
    if answer.keys() - {"role", "content"}:
        return prompt, answer
    return prompt, answer["content"] if answer["content"].strip() else ""


def _under_system(row: Row, prompt: Chat) -> Chat:
    turn = {"role": "system", "content": row.text("system")}
    if not turn["content"].strip() or not prompt or prompt[0] == turn:
        return prompt
    if prompt[0]["role"] == "system":
        raise row.error("`system` differs from the prompt's own system turn. Keep one.")
    return (turn, *prompt)


def _read_tools(row: Row) -> tuple[dict[str, Any], ...]:
    tools = row.parsed("tools") if row["tools"] else []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise row.error("`tools` must be a list of JSON schemas.")
    return tuple(_as_json(row, tools, "tools"))


def _read_turns(row: Row, column: str, role: str) -> Chat:
    if column not in row:
        raise row.error(f"no `{column}` column. {_NEEDS}")
    if isinstance(value := row[column], list | dict):
        return tuple(_read_turn(row, turn, column) for turn in (value if isinstance(value, list) else [value]))
    text = row.text(column)
    if _TURNS_AS_TEXT.match(text) and row.path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx"):
        raise row.error(f"`{column}` holds a list of turns as text. Save such pairs as JSON Lines or Parquet.")
    return ({"role": role, "content": text},) if text else ()


def _read_turn(row: Row, value: Any, column: str) -> Turn:
    """Fields beside the role and the content go to the chat template as they are."""
    cells = row.inner(value, f"each turn of `{column}`").cells
    turn = row.inner({_FIELDS.get(name, name): cell for name, cell in cells.items() if cell is not None}, "a turn")
    others = {
        name: _as_json(row, cell, column)
        for name, cell in value.items()
        if _FIELDS.get(fold(name), fold(name)) not in ("role", "content") and cell not in (None, "", [])
    }
    if fold(turn.text("role")) not in _ROLES or (turn["content"] is None and not others):
        raise row.error(f"each turn of `{column}` needs `content` and a `role`, one of {', '.join(_ROLES)}.")
    if isinstance(turn["content"], list):
        parts = [row.inner(part, f"each part of a turn of `{column}`") for part in turn["content"]]
        if any(part.text("type") != "text" or part["text"] is None for part in parts):
            raise row.error(f"a turn of `{column}` has a part that is not of `type` text. Remove it.")
        content: str | None = "".join(part.text("text") for part in parts)
    else:
        content = None if turn["content"] is None else turn.text("content")
    return {"role": _ROLES[fold(turn.text("role"))], "content": content, **others}


def _as_json(row: Row, value: Any, column: str) -> Any:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise row.error(f"`{column}` holds a value that JSON cannot, such as a date or half of a character.") from None
    return value
