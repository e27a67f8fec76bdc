"""Greedy decoding among the tokens that keep an answer valid. Tokens that leave no choice are fed in bulk."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance.hf
import llguidance.numpy
import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits
from torch.nn import functional

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple, parse_output, serialise
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.errors import UserError
from pvminer_fast.inference.decoding import Decoder, Row, best_of
from pvminer_fast.inference.grammar import Choices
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


class ConstrainedDecoder(Decoder):
    """A row's `index` is its place in `messages`. Log-probs are among the allowed tokens, so a forced one has 0."""

    def __init__(self, model: Any, grammars: Grammars, messages: Sequence[Message], batch_size: int) -> None:
        super().__init__(model, (), batch_size)
        self._grammars, self._messages = grammars, messages
        self._matchers: dict[int, LLMatcher] = {}  # of the rows under way
        self._executor = LLExecutor()

    def _begin(self, rows: list[Row]) -> None:
        with ThreadPoolExecutor() as pool:
            matchers = pool.map(self._grammars.matcher, [self._messages[row.index] for row in rows])
        for row, matcher in zip(rows, matchers, strict=True):
            self._matchers[row.index] = matcher
            self._force(row)

    def _choose(self, rows: list[Row], states: torch.Tensor) -> None:
        live = [at for at, row in enumerate(rows) if not row.finished]
        if not live:
            return
        rows, weight = [rows[at] for at in live], self._head.weight
        candidates, allowed = (torch.from_numpy(part).to(weight.device) for part in self._allowed(rows))
        logits = functional.linear(states[live].to(weight.device), weight[candidates])
        places, logprobs = best_of(logits.masked_fill_(~allowed, -torch.inf))
        for row, token, logprob in zip(rows, candidates[places].tolist(), logprobs.tolist(), strict=True):
            if self._matchers[row.index].consume_token(token):
                row.extend([token], logprob)
            self._force(row)

    def _allowed(self, rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that some row allows, which alone need the head; and [rows, those tokens], who allows which."""
        bits = llguidance.numpy.allocate_token_bitmask(len(rows), self._grammars.tokens.vocab_size)
        matchers = [(self._matchers[row.index], at) for at, row in enumerate(rows)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, matchers, bits)
        octets = bits.view(np.uint8)
        candidates = np.unpackbits(np.bitwise_or.reduce(octets), bitorder="little").nonzero()[0]
        return candidates, octets[:, candidates >> 3] & (1 << (candidates & 7)).astype(np.uint8) != 0

    def _force(self, row: Row) -> None:
        """Add the tokens that must follow, and end the row if its answer is whole or cannot go on."""
        matcher = self._matchers[row.index]
        forced = matcher.compute_ff_tokens()
        if matcher.consume_tokens(forced):
            row.extend(forced)
        if matcher.is_error():
            log.warning("%s: the tokenizer cannot spell a valid reply. It is cut off.", self._messages[row.index].place)
        row.stopped = matcher.is_accepting() and not matcher.is_error() and len(row.answer) <= row.limit
        if matcher.is_error() or (forced and self._loops(row)):
            row.limit = min(row.limit, len(row.answer))
        if row.finished:
            del self._matchers[row.index], row.answer[row.limit :], row.logprobs[row.limit :]

    def _loops(self, row: Row) -> bool:
        triples = parse_output(self._grammars.tokens.decode_str(row.answer)).triples
        return len(triples) - len(set(triples)) >= _LOOP
