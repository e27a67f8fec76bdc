"""Refusing an example that the chat template would train on in part, or wrap twice. Templates drop fields silently."""

from collections.abc import Iterator, Sequence
from typing import Any

from pvminer_fast.annotations.example import REASONING_FIELDS, Chat, Example, Turn, content_of
from pvminer_fast.models.chat import QUESTION, ChatTemplate, TemplateRefusal

_LINKS = ("tool_call_id", "name")  # of a tool's result to its call, which a template may show by their order alone


class FieldCheck:
    """A field counts as shown if the rendering changes with it. Chats of one shape are tried once."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._passed: set[object] = set()

    def __call__(self, example: Example) -> None:
        answers = example.chosen, *example.rejected
        for turn in (*example.prompt, *answers):
            if marker := self._template.marker_in(content_of(turn)):
                raise TemplateRefusal(
                    f"The text holds `{marker}`, a marker of the model's chat template, which is applied here. "
                    "Give the plain text of each turn."
                )
        self._check(example.prompt, example.tools, finished=False)
        for answer in answers:
            if isinstance(answer, dict):
                self._check((QUESTION, answer), (), finished=True)

    def _check(self, chat: Chat, tools: Sequence[Any], *, finished: bool) -> None:
        shape = bool(tools), finished, *((turn["role"], *(name for name in turn if turn[name])) for turn in chat)
        if shape in self._passed:
            return
        (whole,) = self._template.render([chat], tools, finished=finished)
        for name, other, other_tools in _variations(chat, tools, finished):
            try:
                unchanged = self._template.render([other], other_tools, finished=finished) == [whole]
            except TemplateRefusal:
                continue
            if unchanged:
                raise TemplateRefusal(
                    f"The model's chat template does not show {name}. Remove it, or use another model."
                )
        self._passed.add(shape)


def _variations(chat: Chat, tools: Sequence[Any], finished: bool) -> Iterator[tuple[str, Chat, Sequence[Any]]]:
    """The chat with one field changed or taken out at a time, and that field's name."""
    if tools:
        yield "`tools`", chat, ()
    for index, turn in enumerate(chat):
        for field in (field for field, value in turn.items() if value and field != "role"):
            # Templates leave out the reasoning of earlier turns on purpose, as they do when the model is used.
            if (field in REASONING_FIELDS and not finished) or (field in _LINKS and turn["role"] == "tool"):
                continue
            other: Turn = {name: value for name, value in turn.items() if name != field}
            if field == "content":
                other["content"] = turn["content"] + " and more"
            name = f"`{field}`" if field.isidentifier() and len(field) < 40 else "a field"
            yield f"{name} of this {turn['role']} turn", (*chat[:index], other, *chat[index + 1 :]), tools
