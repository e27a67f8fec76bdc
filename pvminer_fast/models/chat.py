"""A model's tokenizer and chat template: the text of a prompt, and the text that an answer adds to it."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

from jinja2 import TemplateError

from pvminer_fast.annotations.example import THINK_END, THINK_START, AnswerTurn, Turn, content_of, split_reasoning
from pvminer_fast.errors import UserError
from pvminer_fast.models import chat_pins
from pvminer_fast.models.source import ModelSource

log = logging.getLogger(__name__)
QUESTION: Turn = {"role": "user", "content": "Question"}
_REPLY = '{"Reply": "a  \\\\ <b>\n\'\xe9\'"}'  # what a template that escapes or reflows text would change
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,}\]")


class TemplateRefusal(UserError):
    """The template cannot render a conversation. Whoever knows the row adds it to the message."""


class ChatTemplate:
    """`thinks` says whether the answers to be trained have reasoning. None, for using a model, is as it was trained."""

    def __init__(self, source: ModelSource, thinks: bool | None = None) -> None:
        self.source, self.tokenizer = source, load_tokenizer(source.tokenizer_folder)
        if not self.tokenizer.chat_template:
            raise UserError(f"model: {source.base_name} has no chat template. Use an Instruct model.")
        self._pin(thinks)
        self._prompt = self.render([[QUESTION]])[0]
        opening, whole, closing = self._finished(_REPLY).rpartition(_REPLY)
        self._copies = bool(whole)
        if not whole:
            opening, _, closing = self._finished("Reply").rpartition("Reply")
        self._opening, self._closing = opening, closing
        self.end_of_turn = self._find_end_of_turn()
        self._end = self.tokenizer.convert_ids_to_tokens(self.end_of_turn)
        self.markers = self._find_markers()

    @classmethod
    def load(cls, model: str, base: str | None = None) -> Self:
        return cls(ModelSource.resolve(model, base))

    def _pin(self, thinks: bool | None) -> None:
        tokenizer, source = self.tokenizer, self.source
        tokenizer.chat_template = template = chat_pins.pin_date(tokenizer.get_chat_template())
        if thinks:
            tokenizer.chat_template = chat_pins.restore_thinking(template)
        elif thinks is not None or not source.record:
            tokenizer.chat_template = template = chat_pins.switch_thinking_off(template)
            if thinks is not None or not source.is_tuned:
                self._prompt = self.render([[QUESTION]])[0]
                opening = self._finished("Reply").rpartition("Reply")[0]
                tokenizer.chat_template = chat_pins.close_thinking(template, self._prompt, opening)
                if source.is_tuned and tokenizer.chat_template != template:
                    log.warning("The model was tuned with its think block open. From here on it is trained closed.")

    def render(
        self, chats: Iterable[Sequence[Turn]], tools: Sequence[Any] = (), *, finished: bool = False
    ) -> list[str]:
        """Each chat with the generation prompt, unless it is `finished`."""
        if not (batch := [list(chat) for chat in chats]):
            return []
        try:
            return self.tokenizer.apply_chat_template(
                batch, tools=list(tools) or None, tokenize=False, add_generation_prompt=not finished
            )
        except (TemplateError, TypeError):  # its message may quote the text
            raise TemplateRefusal(
                "The model's chat template refused a conversation. Check `data.system`, the roles and any tool calls."
            ) from None

    def _finished(self, answer: AnswerTurn) -> str:
        """What the template writes for the answer, after its generation prompt."""
        turn = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
        (whole,) = self.render([[QUESTION, turn]], finished=True)
        # R1's and Gemma 4's templates leave the think block out of a finished turn, and some the last white space.
        prompt = self._prompt[self._prompt.rfind(QUESTION["content"]) :]
        before_thinking = (prompt.partition(mark)[0] for mark in (THINK_START, chat_pins.THOUGHT_START))
        for start in (prompt, *before_thinking, prompt.rstrip()):
            if start in whole:
                return whole.partition(start)[2]
        raise TemplateRefusal(
            f"model: the chat template of {self.source.base_name} does not continue its own generation prompt."
        )

    def answer_text(self, answer: AnswerTurn) -> str:
        """What the template puts between the generation prompt and the end-of-turn token.

        It is rendered after a short question, as some templates move or drop the system message in a finished chat.
        """
        if self._copies and isinstance(answer, str) and answer == answer.strip() and THINK_END not in answer:
            text = self._opening + answer + self._closing
        else:
            text = self._finished(answer)
        if self._end in self._closing and self._end not in text:
            raise TemplateRefusal("The model's chat template does not end this kind of answer with its end token.")
        text = text.rpartition(self._end)[0] if self._end in self._closing else text.removesuffix(self._closing)
        return self._with_one_block(text, content_of(answer))

    def _with_one_block(self, text: str, content: str) -> str:
        thought, rest = split_reasoning(content)
        if THINK_END in content and rest.strip() not in text:
            raise TemplateRefusal(f"The model's chat template cuts the answer at a `{THINK_END}` in it. Remove that.")
        if chat_pins.leaves_think_open(self._prompt) and THINK_END not in text:  # as R1's, which never writes one
            return f"{thought}\n{THINK_END}\n\n{text.lstrip()}"
        if thought not in text:
            raise TemplateRefusal(
                f"The model's chat template leaves out the reasoning before `{THINK_END}`. Remove it."
            )
        if any(end in text and end in self._prompt for end in (THINK_END, chat_pins.THOUGHT_END)):
            raise TemplateRefusal(
                "This answer has reasoning, but those of `data.train` have none, or the model's chat template closes "
                "its think block in every prompt. Remove it."
            )
        return text

    def _find_end_of_turn(self) -> int:
        added = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(self._closing, add_special_tokens=False)
        found = next((token for token in ids if token in added), self.tokenizer.eos_token_id)
        if found is None:
            raise UserError(f"model: the chat template of {self.source.base_name} ends a turn with no special token.")
        return found

    def _find_markers(self) -> list[str]:
        """What the template writes around turns. Text that holds one has been through a template already."""
        (chat,) = self.render([[QUESTION, {"role": "assistant", "content": "Reply"}]], finished=True)
        found = {*_TAG.findall(chat), self._end, self.tokenizer.bos_token, self.tokenizer.eos_token}
        return sorted(found - {None, THINK_START, THINK_END})

    def marker_in(self, text: str) -> str | None:
        return next((marker for marker in self.markers if marker in text), None)

    @property
    def stop_ids(self) -> list[int]:
        """The end-of-turn token that training teaches, and those at which the base model's `generate` stops."""
        path = self.source.base / "generation_config.json"
        own = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else self.source.config.eos_token_id
        return sorted({self.end_of_turn, *(own if isinstance(own, list) else [own])} - {None})


def load_tokenizer(folder: object) -> Any:
    from transformers import AutoTokenizer

    try:  # mistral-common's tokenizer, which transformers prefers where it can, has no chat template
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except (OSError, ValueError):
        raise UserError(f"model: {folder} has no tokenizer that transformers can load.") from None
