"""Prompts and answers as token ids. Training and prediction both take their ids from here."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple, Self

import numpy as np
from tokenizers import Encoding, Tokenizer

from pvminer_fast.annotations.example import Chat, Example
from pvminer_fast.batching.roles import Piece, Role, piece_values, split_answer, token_roles
from pvminer_fast.models.chat import QUESTION, ChatTemplate, TemplateRefusal
from pvminer_fast.models.chat_fields import FieldCheck
from pvminer_fast.models.source import ModelSource

NO_TOKENS = np.empty(0, np.int32)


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
    advantages: tuple[float, ...] = ()  # one for each answer, where the answers are samples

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
    def of(cls, piece: Piece, encoding: Encoding, tokens: int, characters: int) -> Self:
        """The encoding starts with so many tokens and characters that are not the piece's."""
        values = piece_values(piece)
        codes = tuple(piece[0][start:stop] for role, start, stop in values if role is Role.CODE)
        shifted = [(role, start + characters, stop + characters) for role, start, stop in values]
        return cls(np.array(encoding.ids[tokens:], np.int32), token_roles(shifted, encoding.offsets[tokens:]), codes)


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


def _anchors(encoder: Tokenizer, prompt: str, answer: str) -> list[tuple[str, list[int]]]:
    """Texts to tokenise an answer after, with their ids. The first that the answer does not merge with serves.

    SentencePiece puts a space before a text of its own, so there an answer must follow the end of its prompt.
    """
    start = encoder.encode(prompt)
    alone = encoder.encode(prompt + answer).ids == start.ids + encoder.encode(answer).ids
    texts = [""] if alone else [prompt[start.offsets[-1][0] :], "\n", "0", ""]
    return [(text, encoder.encode(text).ids) for text in texts]


class ChatTokenizer(ChatTemplate):
    def __init__(self, source: ModelSource, thinks: bool | None = None) -> None:
        super().__init__(source, thinks)
        # A copy that adds no BOS (the template does), trims no offsets and cuts nothing.
        self._encoder = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._encoder.post_processor = None
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._instruction, self._check_fields = _Instruction("", self._encoder), FieldCheck(self)
        self._ending = _PieceTokens(np.array([self.end_of_turn], np.int32), np.zeros(1, np.uint8), ())
        self._anchors = _anchors(self._encoder, self.render([[QUESTION]])[0], self.answer_text("{}"))
        self._splits = not self._anchors[0][0] and _keeps_pieces_apart(self._encoder)

    @cached_property
    def pieces(self) -> list[str]:
        """Each token as the vocabulary spells it, for every id that the model can write."""
        spell = self._encoder.id_to_token
        return [spell(token) or "" for token in range(max(self.source.config.vocab_size, len(self.tokenizer)))]

    def prompt_ids(self, prompts: Iterable[Chat]) -> list[PromptIds]:
        """The ids of the chat template over each prompt, with the generation prompt."""
        return self._prompt_ids(self.render(prompts))

    def _prompt_ids(self, texts: list[str]) -> list[PromptIds]:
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
        texts, answers = zip(*map(self._texts, examples), strict=True)
        prompts, tokens = self._prompt_ids(list(texts)), {}
        waiting = list(dict.fromkeys(piece for own in answers for answer in own for piece in answer))
        for anchor, start in self._anchors:
            encodings = self._encoder.encode_batch([anchor + text for text, _ in waiting])
            for piece, encoding in zip(waiting, encodings, strict=True):
                if encoding.ids[: len(start)] == start:
                    tokens[piece] = _PieceTokens.of(piece, encoding, len(start), len(anchor))
            waiting = [piece for piece in waiting if piece not in tokens]
        tokenized = []
        for example, prompt, own in zip(examples, prompts, answers, strict=True):
            joined = tuple(self._join([tokens[piece] for piece in answer]) for answer in own)
            codes = frozenset(code for piece in own[0] for code in tokens[piece].codes)
            tokenized.append(TokenizedExample(example.id, *prompt, joined, codes))
        return tokenized

    def _texts(self, example: Example) -> tuple[str, list[list[Piece]]]:
        """The prompt, and the pieces of each answer."""
        try:
            self._check_fields(example)
            answers = [self.answer_text(answer) for answer in (example.chosen, *example.rejected)]
            (prompt,) = self.render([example.prompt], example.tools)
        except TemplateRefusal as refusal:
            raise TemplateRefusal(f"{example.id}: {refusal}") from None
        return prompt, [split_answer(answer) if self._splits else [(answer, False)] for answer in answers]

    def _join(self, pieces: list[_PieceTokens]) -> Answer:
        ids, roles, _ = zip(*pieces, self._ending, strict=True)
        return Answer(np.concatenate(ids), np.concatenate(roles))
