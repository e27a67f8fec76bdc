"""The valid answers to one message, as a Lark grammar for llguidance, spelt as `serialise` spells them."""

import json
import re
import unicodedata
from bisect import bisect_right
from typing import NamedTuple, Self

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.triples import Triple

_CHARACTER = r"[^\\]|\\u[0-9a-f]{4}|\\[^u]"  # of a JSON string; an escape counts as one
_VISIBLE = r'[^\s\\]|\\["\\]'  # no white space and no control character


class Choices(NamedTuple):
    """All that a message's grammar depends on."""

    labels: list[tuple[str, str]]  # each Code and Sub-code that its direction allows
    text: str  # that a Span is a piece of

    @classmethod
    def of(cls, message: Message, codebook: Codebook) -> Self:
        codes = codebook.codes_for(message.direction)
        labels = [(code, sub_code) for code in codes for sub_code in codebook.sub_codes_of(code)]
        return cls(labels, message.text or message.query)

    def composed(self) -> "Choices":
        """As a tokenizer that normalises to NFC, such as Qwen's, shows them to the model and teaches them."""
        return Choices([(_compose(code), _compose(sub_code)) for code, sub_code in self.labels], _compose(self.text))

    def restore(self, triple: Triple) -> Triple:
        """A triple that `composed` allows, spelt as the codebook and the message spell it."""
        composed = self.composed()
        code, sub_code = self.labels[composed.labels.index(triple[:2])]
        if triple.span in self.text:
            return Triple(code, sub_code, triple.span)
        first = composed.text.index(triple.span)
        start, stop = (
            bisect_right(range(len(self.text) + 1), place, key=lambda size: len(_compose(self.text[:size]))) - 1
            for place in (first, first + len(triple.span))
        )
        return Triple(code, sub_code, self.text[start : max(stop, start + 1)].strip())

    def grammar(self, opening: str = "{") -> str:
        """`opening` is the first brace as training teaches it: some chat templates put a space before it."""
        first, last = _quote(opening + '"results": ['), _quote("]}")
        if not self.labels:
            return f"start: {first} {last}"
        heads = (f'{{"Code": {_quote(code)}, "Sub-code": {_quote(sub)}, "Span": "' for code, sub in self.labels)
        characters = re.findall(_CHARACTER, _quote(self.text)[1:-1])
        rules = {
            "start": f'{first} (triple (", " triple)*)? {last}',
            "triple": "LABELS SPAN " + _quote('"}'),
            "LABELS": " | ".join(map(_quote, heads)),
            "SPAN": f"PIECE & /({_VISIBLE})(({_CHARACTER})*({_VISIBLE}))?/",
            "PIECE": "%regex " + json.dumps({"substring_chunks": characters}),
        }
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
