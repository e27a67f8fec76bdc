"""Answers that a grammar keeps valid. Tokens that leave no choice are added without asking the model."""

import logging
from collections.abc import Mapping

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, parse_output, serialise
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.errors import UserError
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.rows import Row
from pvminer_fast.models.chat import QUESTION

log = logging.getLogger(__name__)
_LOOP = 3  # repeated triples after which a reply is cut off
# The default limits guard servers against grammars as large as a long message's. Verbose errors would quote it.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=1 << 40,
    step_lexer_fuel=1 << 40,
    max_lexer_states=1 << 24,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class Grammars:
    """Makes a matcher for each message, over one model's tokens."""

    def __init__(self, chat: ChatTokenizer, codebook: Codebook) -> None:
        self._codebook = codebook
        try:
            # Slices speed up grammars that allow most tokens, and ours allow few.
            self.tokens = llguidance.hf.from_tokenizer(chat.tokenizer, eos_token=chat.end_of_turn, slices=[])
        except ValueError:
            name = chat.source.base_name
            raise UserError(f"model: llguidance cannot read the tokenizer of {name}. Drop --constrained.") from None
        (taught,) = chat.tokenize([Example("", (QUESTION,), "{e\u0301")])
        probe = self.tokens.decode_str(taught.answers[0].ids[:-1].tolist()).rstrip()
        self._opening, self._composes = probe[: probe.find("{") + 1], probe.endswith("\xe9")

    def matcher(self, message: Message) -> LLMatcher:
        choices = Choices.of(message, self._codebook)
        grammar = (choices.composed() if self._composes else choices).grammar(self._opening)
        return LLMatcher(self.tokens, grammar, log_level=0, limits=_LIMITS)

    def reply(self, message: Message, confidences: Mapping[Triple, float], *, cut_off: bool) -> Reply:
        """The answer that has each of these triples once, and closes after the last."""
        choices, kept = Choices.of(message, self._codebook), dict[Triple, float]()
        for triple, confidence in confidences.items():
            kept.setdefault(choices.restore(triple) if self._composes else triple, confidence)
        return Reply(serialise(kept), cut_off, kept)


class ConstrainedRow(Row):
    """Log-probs are among the allowed tokens, so a forced one has 0."""

    matcher: LLMatcher

    def __init__(self, grammars: Grammars, message: Message, limit: int, noise: np.ndarray | None = None) -> None:
        super().__init__(limit, noise=noise, matcher=grammars.matcher(message), vocabulary=grammars.tokens.vocab_size)
        self._tokens, self._place = grammars.tokens, message.place
        self._force()

    def accept(self, token: int, logprob: float) -> None:
        if self.matcher.consume_token(token):
            super().accept(token, logprob)
        self._force()

    def _force(self) -> None:
        """Add the tokens that must follow, and end the answer if it is whole or cannot go on."""
        matcher = self.matcher
        forced = matcher.compute_ff_tokens()
        if matcher.consume_tokens(forced):
            self.answer += forced
            self.logprobs += [0.0] * len(forced)
        if matcher.is_error():
            log.warning("%s: the tokenizer cannot spell a valid reply. It is cut off.", self._place)
        self.stopped = matcher.is_accepting() and not matcher.is_error() and len(self.answer) <= self.limit
        if matcher.is_error() or (forced and self._loops()):
            self.limit = min(self.limit, len(self.answer))
        del self.answer[self.limit :], self.logprobs[self.limit :]

    def _loops(self) -> bool:
        triples = parse_output(self._tokens.decode_str(self.answer)).triples
        return len(triples) - len(set(triples)) >= _LOOP
