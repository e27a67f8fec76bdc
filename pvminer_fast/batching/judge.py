"""Scoring an answer's token ids against an example's gold answer, as `evaluate` scores the same reply."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.examples import counted
from pvminer_fast.annotations.matching import all_comparable
from pvminer_fast.annotations.tallies import Tallies, limits, tally
from pvminer_fast.annotations.triples import Output, parse_output
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import ChatTokenizer, TokenizedExample
from pvminer_fast.errors import UserError


class Judge:
    """The training examples decide which scores apply."""

    def __init__(self, tokenizer: ChatTokenizer, codebook: Codebook, examples: Examples, validation: Examples) -> None:
        self._decode, self._codebook = tokenizer.tokenizer.backend_tokenizer.decode, codebook
        gold = {example: self._read(example.answers[0].ids[:-1].tolist()) for example in (*examples, *validation)}
        if unfit := [
            example.id
            for example, (triples, valid_json) in gold.items()
            if not valid_json or not all(codebook.allows(triple, None) for triple in triples)
        ]:
            named = counted([*dict.fromkeys(unfit)], "example")
            raise UserError(
                f"`objective.name: reward` scores triples, and the gold answer of {named} is not "
                "a `results` list with the codebook's labels. Check `data.codebook`, or use another objective."
            )
        self._gold = {example: output.triples for example, output in gold.items()}
        self.left_out, _ = limits([triple for example in examples for triple in self._gold[example]], codebook)

    def _read(self, ids: Sequence[int]) -> Output:
        triples, valid_json = parse_output(self._decode(ids, skip_special_tokens=False))
        return Output(all_comparable(triples, self._codebook), valid_json)

    def tallies(self, example: TokenizedExample, answers: Sequence[Sequence[int]]) -> Tallies:
        """[answers, metrics, 3]. The answers are without their end-of-turn token."""
        once = cache(lambda ids: tally(self._gold[example], self._read(ids).triples, self._codebook))
        return np.stack([once(tuple(ids)) for ids in answers])
