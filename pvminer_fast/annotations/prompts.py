"""The prompt for a message. Whatever varies comes last, so that the instruction is computed once for many."""

import re
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pvminer_fast.annotations.codebook import Codebook, Direction
from pvminer_fast.annotations.example import Chat
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.tables import DATA_FOLDER, fold
from pvminer_fast.errors import UserError
from pvminer_fast.files.text_files import read_text

_DIRECTIONS: tuple[Direction | None, ...] = ("Y", "N", None)
_ANY_TEXT, _ANY_VALUE = "\x00text\x00", re.compile("\x00text\x00|\x00(\\w+)\x00")
_GIVEN = {"text", "direction", "labels", "codebook"}  # a template's other names are columns
_HAS = "A template has text, direction, labels, codebook and your own columns."
_NO_CONTEXT = {"annotations", "answer", "code", "subcode", "span", "group", "id", "query", "topatyn", "formatversion"}


class Prompter:
    """Renders messages through a Jinja template: ours, a file, or the template's own text.

    A text of more than `window` characters is a document, and has a prompt for each of its windows.
    """

    def __init__(
        self,
        codebook: Codebook,
        template: str | None = None,
        system: str | None = None,
        *,
        shows_direction: bool = True,
        window: int | None = None,
    ) -> None:
        self.codebook, self.system, self.shows_direction, self.window = codebook, system, shows_direction, window
        inline = template is not None and "{" in template
        self._name = "data.template" if inline else template or DATA_FOLDER / "prompt.jinja"
        self.source = template if template and inline else read_text(Path(self._name).expanduser())
        environment = ImmutableSandboxedEnvironment(
            undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        try:
            self._template = environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{self._name}, line {error.lineno}: {error.message} Mend the template.") from None
        except (RecursionError, SyntaxError, ValueError):  # Python's own limits, met in compiling it
            raise UserError(f"{self._name} is nested too deeply, or a number is too long. Mend it.") from None
        parsed = environment.parse(self.source)
        self.context = sorted(meta.find_undeclared_variables(parsed) - _GIVEN)
        for name in (name for name in self.context if fold(name) in _NO_CONTEXT | _GIVEN):
            raise UserError(f"{self._name}: `{name}` cannot stand in a template. {_HAS}")
        self._only_inserts_text = _only_inserts_text(parsed) and not self.context
        self._around: dict[Direction | None, list[str]] = {}  # as `frames`, of the directions that have come up
        self._template.globals = dict(self._template.globals)  # every rendering copies them, slowly from a ChainMap
        # Plain values only: the sandbox would let a template call the codebook's methods.
        fields = codebook.model_dump() | {"has_directions": codebook.has_directions}
        self._fixed = {"labels": describe_labels(codebook), "codebook": fields}
        try:
            first, second = (self._render(self._stand_in(text, "N")) for text in ("one", "two"))
        except Exception as error:  # an expression can raise anything
            raise UserError(f"{self._name}: {error}. {_HAS}") from None
        if first == second:
            raise UserError(f"{self._name} leaves out the message. Put {{{{ text }}}} at its end.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A compiled template cannot be pickled, so a worker compiles its own."""
        make = partial(Prompter, shows_direction=self.shows_direction, window=self.window)
        return make, (self.codebook, self.source, self.system), {"_name": self._name}

    def _stand_in(self, text: str, direction: Direction | None) -> Message:
        context = tuple((name, f"\x00{name}\x00") for name in self.context)
        return Message("", text, direction=direction, place="a direction", context=context)

    def _render(self, message: Message) -> str:
        direction = message.direction if self.shows_direction else None
        return self._template.render(
            self._fixed, **dict(message.context), text=message.text.strip(), direction=direction or ""
        )

    @cached_property
    def frames(self) -> dict[Direction | None, list[str]]:
        """For each direction, what the prompt has around the message, and around and in place of its other columns."""
        prompts = {direction: self.user_turn(self._stand_in(_ANY_TEXT, direction)) for direction in _DIRECTIONS}
        return {direction: [part or "" for part in _ANY_VALUE.split(prompt)] for direction, prompt in prompts.items()}

    @property
    def varies_with_direction(self) -> bool:
        return any(frame != self.frames[None] for frame in self.frames.values())

    def directions_of(self, chat: Chat) -> list[Direction | None]:
        """Those under which some message would have this prompt."""
        text = chat[-1]["content"] or ""
        if chat != with_system(({"role": "user", "content": text},), self.system):
            return []
        fitting = (one for one, frame in self.frames.items() if text.startswith(frame[0]) and text.endswith(frame[-1]))
        return list(fitting)

    def user_turn(self, message: Message) -> str:
        return "".join(self.user_parts(message))

    def user_parts(self, message: Message) -> tuple[str, str]:
        """The user's turn as a start that its direction's messages share, if that is sure, and the rest."""
        if message.query_blocks:
            return "", message.query
        try:
            if not self._only_inserts_text:
                return "", self._render(message)
            if message.direction not in self._around:
                self._around[message.direction] = self._render(replace(message, text=_ANY_TEXT)).split(_ANY_TEXT)
        except Exception:  # its reason can quote the message
            raise UserError(f"{self._name} fails on {message.place}. Mend the template.") from None
        opening, *rest = self._around[message.direction]
        return opening, message.text.strip().join(["", *rest])

    def chat(self, message: Message) -> Chat:
        return with_system(({"role": "user", "content": self.user_turn(message)},), self.system)


def _only_inserts_text(node: nodes.Node) -> bool:
    """Whether each use of the message is a bare `{{ text }}`, so that nothing else in the prompt depends on it."""
    if isinstance(node, nodes.Output):
        return all(isinstance(part, nodes.Name) or not _uses_text(part) for part in node.nodes)
    if isinstance(node, nodes.Template | nodes.If):
        return all(map(_only_inserts_text, node.iter_child_nodes()))
    return not _uses_text(node)


def _uses_text(node: nodes.Node) -> bool:
    return any(isinstance(one, nodes.Name) and one.name == "text" for one in (node, *node.find_all(nodes.Name)))


def with_system(chat: Chat, system: str | None) -> Chat:
    """The chat under the configured system message, unless it brings its own."""
    return ({"role": "system", "content": system}, *chat) if system and chat[0]["role"] != "system" else chat


def describe_labels(codebook: Codebook) -> str:
    """A line for each Code and Sub-code. A Sub-code that several Codes share is described once."""
    lines, described = [], set()
    for name, code in codebook.codes.items():
        heading = f"{name} ({code.direction} only)" if code.direction else name
        lines.append(_line(heading, code.description))
        for sub_code, description in code.sub_codes.items():
            lines.append(_line(f"- {sub_code}", "" if (sub_code, description) in described else description))
            described.add((sub_code, description))
    return "\n".join(lines)


def _line(label: str, description: str) -> str:
    return f"{label}: {' '.join(description.split())}" if description.strip() else label
