"""Guessing an answer's next tokens, so that one pass can check several. A wrong guess costs time, and changes nothing.

An answer is scaffolding and labels, which recur, and Spans, which are copied from the message. So it is read as
symbols: a token of the scaffolding or a label stands for itself, the message's next token is COPY, and any other is
OTHER. Counts of which symbol followed which few give each guess its chance. They start from the codebook, and learn
from the replies.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import accumulate

from pvminer_fast.batching.roles import Role
from pvminer_fast.batching.tokens import Answer

COPY, OTHER, START = -1, -2, -3
_CONTEXTS = (14, 7, 3, 1)  # symbols; the longest that has been seen often enough counts
_ENOUGH = 3
LESSONS = 500  # replies that are learnt from; more cost the host time, and hardly improve the guesses
_SPACES = ("\u0120", "\u2581", "")  # as byte-level tokenizers and SentencePiece spell one, or none


class Drafter:
    """`answers` show the format and every label. `pieces` spells each token, as in the tokenizer's vocabulary.

    It goes on to learn from the first `lessons` replies.
    """

    def __init__(self, answers: Iterable[Answer], pieces: Sequence[str], lessons: int = LESSONS) -> None:
        self.pieces, self.tokens = pieces, {piece: token for token, piece in enumerate(pieces)}
        self.fixed: set[int] = set()
        self.guesses: dict[tuple[int, ...], tuple[int, float]] = {}  # the likeliest symbol, and its chance
        self._counts: dict[tuple[int, ...], dict[int, int]] = {}
        self._lessons = lessons
        for ids, roles in answers:
            symbols = [START]
            for token, role in zip(ids[:-1].tolist(), roles.tolist(), strict=False):
                symbols.append(token if not role & Role.SPAN else COPY if symbols[-1] in (COPY, OTHER) else OTHER)
            self.fixed.update(symbols)
            self._count([*symbols, OTHER])

    def learn(self, symbols: list[int]) -> None:
        if self._lessons:
            self._lessons -= 1
            self._count([*symbols, OTHER])

    def _count(self, symbols: list[int]) -> None:
        for at in range(1, len(symbols)):
            for context in {tuple(symbols[max(0, at - length) : at]) for length in _CONTEXTS}:
                counts = self._counts.setdefault(context, {})
                counts[symbols[at]] = counts.get(symbols[at], 0) + 1
                if (total := sum(counts.values())) >= _ENOUGH:
                    best = max(counts, key=counts.__getitem__)
                    self.guesses[context] = best, counts[best] / total


class Draft:
    """Follows one answer."""

    def __init__(self, drafter: Drafter, message: list[int]) -> None:
        self._drafter, self.symbols = drafter, [START]
        pieces = [drafter.pieces[token] for token in message]
        self._text, self._ends = "".join(pieces), list(accumulate(map(len, pieces)))
        self._span, self._place = "", -1  # the Span so far, and where it ends in the text

    def branch(self) -> "Draft":
        """For an answer that has been the same so far."""
        other = copy(self)
        other.symbols = [*self.symbols]
        return other

    def propose(self, answer: list[int], most: int, least_chance: float) -> list[int]:
        """Up to `most` tokens, for as long as the chance that all of them are right is `least_chance`."""
        self.follow(answer)
        guesses, pieces = self._drafter.guesses, self._drafter.pieces
        context, place, chance, draft = tuple(self.symbols[-_CONTEXTS[0] :]), self._place, 1.0, list[int]()
        while len(draft) < most:
            for length in _CONTEXTS:
                if guess := guesses.get(context[-length:]):
                    break
            symbol, share = guess or (OTHER, 0)
            token = self._copied(place) if symbol == COPY else symbol
            if token < 0 or (chance := chance * share) < least_chance:
                break
            draft.append(token)
            context, place = (
                (*context[1 - _CONTEXTS[0] :], symbol),
                place + len(pieces[token]) if symbol == COPY else -1,
            )
        return draft

    def follow(self, answer: list[int]) -> None:
        drafter = self._drafter
        for token in answer[len(self.symbols) - 1 :]:
            piece = drafter.pieces[token]
            if self._place >= 0 and token == self._copied(self._place):
                symbol, self._span, self._place = COPY, self._span + piece, self._place + len(piece)
            elif token in drafter.fixed:
                symbol, self._span, self._place = token, "", -1
            else:
                self._span = self._span + piece if self._span + piece in self._text else piece
                found = ((self._text.find(space + self._span), len(space + self._span)) for space in _SPACES)
                symbol, self._place = OTHER, next((at + length for at, length in found if at >= 0), -1)
            self.symbols.append(symbol)

    def _copied(self, place: int) -> int:
        """The token that goes on from this place. A Span's first word, without its space, may be cut another way."""
        if not 0 <= place < len(self._text):
            return OTHER
        rest = self._text[place : self._ends[bisect_right(self._ends, place)]]
        while rest and rest not in self._drafter.tokens:
            rest = rest[:-1]
        return self._drafter.tokens[rest] if rest else OTHER
