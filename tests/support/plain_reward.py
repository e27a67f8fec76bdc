"""The `reward` objective from its equations: samples drawn from full logits, plain sets, and separate sequences."""

import re
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.triples import parse_output
from pvminer_fast.inference.rows import noise
from tests.support.plain import Plain, answer_logprobs

BOOK = Codebook.load("pv-miner")


def counts(gold, given):
    """Right, predicted and gold, for Code, Sub-code, Span and triple."""
    known = [set(BOOK.codes), set(BOOK.sub_codes)]
    sets = [[{triple[at] for triple in side} & known[at] for side in (gold, given)] for at in (0, 1)]
    code, sub_code, triple = ([len(a & b), len(b), len(a)] for a, b in [*sets, (set(gold), set(given))])
    free, spans = ([words for t in side if (words := set(re.findall(r"\S+", t[2].lower())))] for side in (gold, given))
    for b in spans:
        if hits := [a for a in free if a <= b or b <= a or len(a & b) >= 0.6 * len(a | b)]:
            free.remove(hits[0])
    return np.array([code, sub_code, [len(gold) - len(free), len(spans), len(gold)], triple])


class PlainReward(Plain):
    """The trainer's own samples are used, once each token is shown to be the one that its random number picks."""

    def __init__(self, model, trainer, tokenizer):
        self.model, self.tokenizer, self.totals, self.facts = model, tokenizer, 0, Counter()
        draw = trainer.draw

        def watched(examples, samples, seed):
            self.drawn, self.seed = draw(examples, samples, seed), seed
            return self.drawn

        trainer.draw = watched

    def _triples(self, ids):
        return parse_output(self.tokenizer.decode([one for one in ids if one != self.tokenizer.eos_token_id])).triples

    @torch.no_grad()
    def _score(self, examples):
        """Each sample's counts."""
        for example, drawn in zip(examples, self.drawn, strict=True):
            numbers = noise(self.seed, [example.prompt], len(drawn.answers), 1000)
            for ids, own in zip(drawn.answers, numbers, strict=True):
                tokens = torch.tensor([[*example.prompt.tolist(), *ids[:-1]]], device=self.model.device)
                chances = self.model(tokens, logits_to_keep=len(ids)).logits[0].softmax(-1).cpu().numpy()
                upper, share = (table[range(len(ids)), ids] for table in (chances.cumsum(1), chances))
                assert np.abs(own[: len(ids)] - np.clip(own[: len(ids)], upper - share, upper)).max() < 1e-4
        pairs = zip(examples, self.drawn, strict=True)
        return np.array(
            [[counts(self._triples(e.answers[0].ids), self._triples(ids)) for ids in d.answers] for e, d in pairs]
        )

    def backward(self, examples):
        self.model.zero_grad()
        self.table, total = self._score(examples), 0
        self.totals += self.table.sum((0, 1))
        sizes = self.totals[:, 1] + self.totals[:, 2]
        f1, sizes = 2 * self.totals[:, 0] / sizes, sizes / sizes.mean()
        for example, drawn, rows in zip(examples, self.drawn, self.table, strict=True):
            cut = [ids[-1] != self.tokenizer.eos_token_id for ids in drawn.answers]
            rewards = [
                fmean((2 * row[:, 0] - f1 * row[:, 1]) / sizes) - off for row, off in zip(rows, cut, strict=True)
            ]
            self.facts.update(
                cut_off=sum(cut), repeated=len(cut) - len(set(drawn.answers)), ranked=len(set(rewards)) > 1
            )
            for ids, reward in zip(drawn.answers, rewards, strict=True):
                advantage = min(3, max(-3, reward - fmean(rewards)))
                loss = (
                    -advantage
                    * answer_logprobs(self.model, example.prompt, np.array(ids)).sum()
                    / self.table[..., 0, 0].size
                )
                loss.backward()
                total += loss.item()
        return total

    def _mean_f1(self, table):
        right, given, gold = table.sum((0, 1)).T
        return fmean(2 * right / np.maximum(1, given + gold))

    def check(self, figures):
        assert figures["samples/f1"] == pytest.approx(self._mean_f1(self.table))
        return dict(self.facts)

    def validation_error(self, figures, examples):
        return abs(figures["samples/f1"] - self._mean_f1(self._score(examples)))
