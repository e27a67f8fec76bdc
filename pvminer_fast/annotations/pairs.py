"""Rejected answers: the gold answer with one label swapped, one triple dropped or one triple added."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from random import Random
from typing import Any

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import Confusions
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import Triple, serialise

KINDS = ("confusion", "missing", "extra")
_EXTRA_TRIES = 20
_MAX_WORDS_WITHOUT_GOLD = 8

Answer = list[Triple]


class PairBuilder:
    """Builds each message's rejected answers. They depend on the seed and the message, not on its neighbours.

    An edit never yields a triple that the gold answer has. So the three kinds hold as many triples as the gold, one
    fewer and one more, and differ as sets from it and from each other.
    """

    def __init__(
        self, codebook: Codebook, confusions: Confusions | None = None, kinds: Collection[str] = KINDS, seed: int = 0
    ) -> None:
        self._codebook, self._confusions, self._seed = codebook, confusions or Confusions(), seed
        edits = {"confusion": self._confuse, "missing": self._drop, "extra": self._add}
        self._edits = {kind: edit for kind, edit in edits.items() if kind in kinds}
        self._wrongly_given = sum(map(Counter, self._confusions.code.values()), Counter[str]())

    def rejected(self, message: Message) -> dict[str, str]:
        """The rejected answer of each kind that the message allows."""
        edited = (
            (kind, edit(message, Random(f"{self._seed}/{kind}/{message.id}"))) for kind, edit in self._edits.items()
        )
        return {kind: serialise(answer) for kind, answer in edited if answer}

    def rows(self, message: Message, prompter: Prompter) -> Iterator[dict[str, Any]]:
        """The message's rows of a pairs file."""
        shared = {"prompt": prompter.user_turn(message), "chosen": serialise(message.triples)}
        for kind, rejected in self.rejected(message).items():
            yield {"id": message.id, "kind": kind, **shared, "rejected": rejected}

    def _confuse(self, message: Message, rng: Random) -> Answer | None:
        distinct = list(dict.fromkeys(message.triples))
        for triple in rng.sample(distinct, len(distinct)):
            if wrong := self._relabel(triple, message, rng):
                return [wrong if other == triple else other for other in message.triples]
        return None

    def _relabel(self, triple: Triple, message: Message, rng: Random) -> Triple | None:
        valid = [
            Triple(code, sub_code, triple.span)
            for code in self._codebook.codes_for(message.direction)
            for sub_code in self._codebook.sub_codes_of(code)
        ]
        swaps: list[list[Triple]] = []  # for each counted wrong label, the triples that it can lead to
        counts = []
        for field, table in enumerate((self._confusions.code, self._confusions.sub_code)):
            for label, count in sorted(table.get(triple[field], {}).items()):
                labelled = [option for option in valid if option[field] == label]
                other_kept = [option for option in labelled if option[1 - field] == triple[1 - field]]
                if count and (
                    options := [option for option in other_kept or labelled if option not in message.triples]
                ):
                    swaps.append(options)
                    counts.append(count)
        if swaps:
            return rng.choice(rng.choices(swaps, counts)[0])
        new = [option for option in valid if option not in message.triples]
        codes = list(dict.fromkeys(option.code for option in new))
        if not codes:
            return None
        code = triple.code if triple.code in codes else rng.choice(codes)
        return rng.choice([option for option in new if option.code == code])

    def _drop(self, message: Message, rng: Random) -> Answer | None:
        distinct = list(dict.fromkeys(message.triples))
        if len(distinct) < 2:
            return None
        dropped = rng.choice(distinct)
        return [triple for triple in message.triples if triple != dropped]

    def _add(self, message: Message, rng: Random) -> Answer | None:
        gold = list(message.triples)
        # Where the file has only the whole prompt, the gold Spans are all that we know to be from the message.
        text = message.text or (rng.choice(gold).span if gold else "")
        words = [word.span() for word in re.finditer(r"\S+", text)]
        codes = self._codebook.codes_for(message.direction)
        counts = [self._wrongly_given[code] for code in codes]
        for _ in range(_EXTRA_TRIES if words and codes else 0):
            code = rng.choices(codes, counts if any(counts) else None)[0]
            # As long as a gold Span, so that its length does not give it away.
            length = len(rng.choice(gold).span.split()) if gold else rng.randint(1, _MAX_WORDS_WITHOUT_GOLD)
            length = min(length, len(words))
            first = rng.randint(0, len(words) - length)
            span = text[words[first][0] : words[first + length - 1][1]]
            extra = Triple(code, rng.choice(self._codebook.sub_codes_of(code)), span)
            if extra not in gold:
                start = message.text.find if message.text else message.query.rfind
                place = next((at for at, triple in enumerate(gold) if start(triple.span) > start(span)), len(gold))
                return [*gold[:place], extra, *gold[place:]]
        return None
