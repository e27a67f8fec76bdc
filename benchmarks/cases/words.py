"""A byte-level BPE tokenizer without training: each made-up word is one token, as is each piece of the JSON."""

from collections.abc import Iterable
from itertools import count, groupby, islice, product
from string import ascii_lowercase
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from pvminer_fast.batching.tokens import Answer

_END, _PAD = "<end>", "<pad>"
_JSON = ('{"', "results", '":', ' [{"', "Code", ' "', '",', "Sub", "-code", "Span", '"},', ' {"', '"}]}')
_RESERVED = 320  # ids for the special tokens, the bytes and the JSON
_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"


def words(vocabulary: int) -> list[str]:
    """` a` to ` z`, ` aa` and so on, as many as fit in a model's vocabulary."""
    spellings = (letters for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    return [" " + "".join(letters) for letters in islice(spellings, max(0, vocabulary - _RESERVED))]


def spell(ids: Iterable[int], spellings: list[str]) -> str:
    return "".join(spellings[token % len(spellings)] for token in ids)


def spell_triples(answer: Answer, spellings: list[str]) -> list[dict[str, str]]:
    runs = groupby(zip(answer.roles.tolist(), answer.ids.tolist(), strict=True), key=lambda token: token[0])
    values = [spell((token for _, token in run), spellings) for role, run in runs if role]
    return [dict(zip(("Code", "Sub-code", "Span"), values[at:], strict=False)) for at in range(0, len(values), 3)]


def word_tokenizer(vocabulary: int = 0) -> Any:
    """Qwen's class, because transformers loads no other for a Qwen model. The ids 0 and 1 end a turn and pad."""
    pieces = [piece.replace(" ", "Ġ") for piece in (*words(vocabulary), *_JSON)]
    merged = dict.fromkeys(piece[:length] for piece in pieces for length in range(2, len(piece) + 1))
    tokens = [_END, _PAD, *sorted(ByteLevel.alphabet()), *merged]
    return Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[(token[:-1], token[-1]) for token in merged],
        eos_token=_END,
        pad_token=_PAD,
        unk_token=_PAD,
        chat_template=_TEMPLATE,
    )
