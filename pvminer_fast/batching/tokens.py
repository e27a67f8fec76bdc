"""Prompts and answers as token ids. Training and prediction both take their ids from here."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import accumulate, chain
from typing import Any, NamedTuple, Self

import numpy as np
from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer

from pvminer_fast.annotations.example import Example
from pvminer_fast.batching.roles import Piece, Role, piece_values, split_answer, token_roles
from pvminer_fast.errors import UserError
from pvminer_fast.models.source import ModelSource

TEMPLATE_DATE = date(2024, 7, 26)  # the one that Llama 3's template falls back on
_FIXED_CLOCK = (
    "{%- macro strftime_now(format) %}{{- format"
    + "".join(f" | replace('%{code}', '{TEMPLATE_DATE:%{code}}')" for code in [*"aAbBdmyYHIMSp", "-d", "-m"])
    + " }}{%- endmacro %}"
)
NO_TOKENS = np.empty(0, np.int32)

Prompt = Sequence[dict[str, str]]


class PromptIds(NamedTuple):
    instruction: np.ndarray  # one array serves all prompts that start with it
    rest: np.ndarray


class Answer(NamedTuple):
    ids: np.ndarray  # int32, the end-of-turn token last
    roles: np.ndarray  # uint8 bits of `Role`


@dataclass(frozen=True, slots=True, eq=False)
class TokenizedExample:
    id: str
    instruction: np.ndarray
    rest: np.ndarray
    answers: tuple[Answer, ...]  # the chosen one, then the rejected
    codes: frozenset[str] = frozenset()  # of the chosen answer

    @property
    def prompt(self) -> np.ndarray:
        return np.concatenate([self.instruction, self.rest])

    @property
    def prompt_length(self) -> int:
        return len(self.instruction) + len(self.rest)

    @property
    def length(self) -> int:
        """Of the prompt and the longest answer."""
        return self.prompt_length + max(len(answer.ids) for answer in self.answers)


class _PieceTokens(NamedTuple):
    ids: np.ndarray
    roles: np.ndarray
    codes: tuple[str, ...]

    @classmethod
    def of(cls, piece: Piece, encoding: Encoding) -> Self:
        values = piece_values(piece)
        codes = tuple(piece[0][start:stop] for role, start, stop in values if role is Role.CODE)
        return cls(np.array(encoding.ids, np.int32), token_roles(values, encoding.offsets), codes)


class _Instruction:
    """A common start of prompts, tokenised once.

    Tokens can merge across any cut, so each prompt is tokenised from a little before the instruction's end. Its ids
    are spliced on only where they have fallen into step with the instruction's; otherwise it is tokenised whole.
    """

    OVERLAP, AGREEMENT, MARGIN = 48, 8, 16  # in tokens, counted back from the end

    def __init__(self, text: str, encoder: Tokenizer) -> None:
        self.text, self.ids, self.cut = text, NO_TOKENS, 0
        self.overlap: list[int] = []
        whole = encoder.encode(text)
        if len(whole) <= self.OVERLAP:
            return
        cut = whole.offsets[-self.OVERLAP][0]
        tail, last = encoder.encode(text[cut:]).ids, self.AGREEMENT + self.MARGIN
        if tail[-last:] == whole.ids[-last:]:
            self.ids, self.cut = np.array(whole.ids[: -self.MARGIN], np.int32), cut
            self.overlap = tail[: -self.MARGIN]


def _keeps_pieces_apart(encoder: Tokenizer) -> bool:
    """Whether an answer is divided between its pieces before any merging, so that each can be tokenised alone."""
    spans = ("b", "b.", " b ", "1", "-", "")
    answer = json.dumps({"results": [{"Code": "A", "Sub-code": "a", "Span": span} for span in spans]})
    whole, parts = encoder.encode(answer), [encoder.encode(text).ids for text, _ in split_answer(answer)]
    words, cuts = whole.word_ids, accumulate(map(len, parts[:-1]))
    return whole.ids == [*chain(*parts)] and all(words[cut - 1] != words[cut] for cut in cuts)


def _pin_template(template: str) -> str:
    """Fix the date and turn thinking off. The template is saved with the result, so servers get the same ids too."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template = re.sub(call, lambda found: json.dumps(TEMPLATE_DATE.strftime(found[2])), template)
    if re.search(r"strftime_now\s*\(", template) and _FIXED_CLOCK not in template:
        template = _FIXED_CLOCK + template  # for a format that is computed
    no_thinking = "{%- set enable_thinking = false %}"
    return no_thinking + template if "enable_thinking" in template and no_thinking not in template else template


class ChatTokenizer:
    def __init__(self, source: ModelSource) -> None:
        from transformers import AutoTokenizer

        self.source = source
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
        except (OSError, ValueError):
            raise UserError(f"model: {source.tokenizer_folder} has no tokenizer that transformers can load.") from None
        if not self.tokenizer.chat_template:
            raise UserError(f"model: {source.base_name} has no chat template. Use an Instruct model.")
        self.tokenizer.chat_template = _pin_template(self.tokenizer.get_chat_template())
        # A copy that adds no BOS (the template does), trims no offsets and cuts nothing.
        self._encoder = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._encoder.post_processor = None
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._instruction = _Instruction("", self._encoder)
        self.end_of_turn = self._find_end_of_turn()
        self._ending = _PieceTokens(np.array([self.end_of_turn], np.int32), np.zeros(1, np.uint8), ())
        self._splits = _keeps_pieces_apart(self._encoder)

    @classmethod
    def load(cls, model: str) -> Self:
        return cls(ModelSource.resolve(model))

    def _render(self, prompts: Iterable[Prompt], add_generation_prompt: bool = True) -> list[str]:
        if not (chats := [list(prompt) for prompt in prompts]):
            return []
        try:
            return self.tokenizer.apply_chat_template(
                chats, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError:  # its message may quote the text
            raise UserError("The model's chat template refused a prompt. Check `data.system` and the roles.") from None

    def _find_end_of_turn(self) -> int:
        turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
        ending = self._render([turns], add_generation_prompt=False)[0].rpartition("Reply")[2]
        added = self._encoder.get_added_tokens_decoder()
        found = next((i for i in self._encoder.encode(ending).ids if i in added), self.tokenizer.eos_token_id)
        if found is None:
            raise UserError(f"model: the chat template of {self.source.base_name} ends a turn with no special token.")
        return found

    @property
    def stop_ids(self) -> list[int]:
        """The end-of-turn token that training teaches, and those at which the base model's `generate` stops."""
        path = self.source.base / "generation_config.json"
        own = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else self.source.config.eos_token_id
        return sorted({self.end_of_turn, *(own if isinstance(own, list) else [own])} - {None})

    def prompt_ids(self, prompts: Iterable[Prompt]) -> list[PromptIds]:
        """The ids of the chat template over each prompt, with the generation prompt."""
        texts = self._render(prompts)
        known, common = self._instruction, os.path.commonprefix(texts)  # noqa: RUF071
        if not common.startswith(known.text) or len(common) > 1.1 * len(known.text):
            self._instruction = known = _Instruction(common, self._encoder)
        found = []
        for text, tail in zip(texts, self._encoder.encode_batch_fast([t[known.cut :] for t in texts]), strict=True):
            ids = tail.ids
            if ids[: len(known.overlap)] == known.overlap:
                found.append(PromptIds(known.ids, np.array(ids[len(known.overlap) :], np.int32)))
            else:
                found.append(PromptIds(NO_TOKENS, np.array(self._encoder.encode(text).ids, np.int32)))
        return found

    def tokenize(self, examples: Sequence[Example]) -> list[TokenizedExample]:
        """Labels and Spans that stand in several of the answers are tokenised once."""
        prompts = self.prompt_ids(example.prompt for example in examples)
        answers = [[self._pieces(text) for text in (example.chosen, *example.rejected)] for example in examples]
        distinct = dict.fromkeys(piece for own in answers for answer in own for piece in answer)
        encodings = self._encoder.encode_batch([text for text, _ in distinct])
        tokens = dict(zip(distinct, map(_PieceTokens.of, distinct, encodings), strict=True))
        tokenized = []
        for example, prompt, own in zip(examples, prompts, answers, strict=True):
            joined = tuple(self._join([tokens[piece] for piece in answer]) for answer in own)
            codes = frozenset(code for piece in own[0] for code in tokens[piece].codes)
            tokenized.append(TokenizedExample(example.id, *prompt, joined, codes))
        return tokenized

    def _pieces(self, answer: str) -> list[Piece]:
        return split_answer(answer) if self._splits else [(answer, False)]

    def _join(self, pieces: list[_PieceTokens]) -> Answer:
        ids, roles, _ = zip(*pieces, self._ending, strict=True)
        return Answer(np.concatenate(ids), np.concatenate(roles))
