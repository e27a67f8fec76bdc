"""What the readers hand to the trainer."""

from dataclasses import dataclass
from typing import Any

Turn = dict[str, Any]  # `role`, `content`, and whatever else the file gives it, such as `tool_calls`
Chat = tuple[Turn, ...]
AnswerTurn = str | Turn  # the assistant's; a string is a turn with nothing but that content

THINK_START, THINK_END = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # transformers takes them for one


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its gold answer, with every rejected answer paired with it."""

    id: str  # the row's id, or else its place in the file, such as "row 12"; never text
    prompt: Chat  # the system message included
    chosen: AnswerTurn
    rejected: tuple[AnswerTurn, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()


def content_of(turn: AnswerTurn) -> str:
    return turn if isinstance(turn, str) else turn.get("content") or ""


def has_reasoning(answer: AnswerTurn) -> bool:
    if isinstance(answer, dict) and any(answer.get(field) for field in REASONING_FIELDS):
        return True
    return bool(split_reasoning(content_of(answer))[0])


def split_reasoning(content: str) -> tuple[str, str]:
    """What stands in a think block that opens the content, and what follows it."""
    thought, closed, rest = content.partition(THINK_END)
    if not closed or content.lstrip().startswith("{"):  # a Span may quote the tag
        return "", content
    return thought.strip().removeprefix(THINK_START).strip(), rest.lstrip("\n")
