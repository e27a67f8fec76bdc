"""Messages that are nearly the same, so that a model trained on one has as good as seen the other.

The result is exact and does not depend on the messages' order. docs/data.md states the rules.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

from pvminer_fast.annotations.messages import Message

_WORD = re.compile(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]")  # Chinese and Japanese have no spaces
_OWN_WORDS = 8  # two people may well write the same text if it is shorter
_MOST_COPIES = 50  # a phrase in more messages is a stock phrase; this also bounds the work for each message
_ROWS_AT_ONCE = 2000

Link = tuple[int, int]


def families(messages: Sequence[Message]) -> list[int]:
    """A number for each message, which it shares with its copies and near copies, and with theirs."""
    words = [" ".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold())) for text in _own_texts(messages)]
    counted = [
        bool(own) and (not message.group or _length(own) >= _OWN_WORDS)
        for message, own in zip(messages, words, strict=True)
    ]
    texts = sorted({own for own, counts in zip(words, counted, strict=True) if counts})
    family = dict(zip(texts, components(len(texts), [*_extended(texts), *_overlapping(texts)]), strict=True))
    return [family[own] if counted[at] else len(texts) + at for at, own in enumerate(words)]


def components(count: int, links: Sequence[Link]) -> list[int]:
    """A number for each of `count` things, shared by those that links connect."""
    ends = np.array(links, dtype=np.int64).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links), dtype=bool), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1].tolist()


def _length(words: str) -> int:
    return words.count(" ") + 1


def _stock_above(messages: int) -> int:
    return min(_MOST_COPIES, max(5, messages // 4))


def _own_texts(messages: Sequence[Message]) -> Iterator[str]:
    """Each text. Where there is only a whole prompt, its instruction is taken out by the block and then by the line."""
    prompts = [message.query_blocks for message in messages if not message.text]
    most = max(1, min(_stock_above(len(prompts)), len(prompts) - 1))

    def unshared(wholes: Sequence, cut: Callable[..., Iterable[str]]) -> list[str]:
        counts = Counter(piece for whole in set(wholes) for piece in set(cut(whole)))
        return ["".join(piece for piece in cut(whole) if counts[piece] <= most) for whole in wholes]

    own = iter(unshared(unshared(prompts, iter), lambda text: text.splitlines(keepends=True)))
    return (message.text or next(own) for message in messages)


def _extended(texts: list[str]) -> Iterator[Link]:
    """Each of the sorted texts with those that go on from it. A short one needs a short ending, or a signature."""
    endings: dict[Link, str] = {}
    starts: list[int] = []  # the texts that the present one starts with
    for at, text in enumerate(texts):
        while starts and not text.startswith(texts[starts[-1]] + " "):
            starts.pop()
        if starts:
            endings[starts[-1], at] = text[len(texts[starts[-1]]) + 1 :]
        starts.append(at)
    uses = Counter(endings.values())
    for link, ending in endings.items():
        length = _length(texts[link[0]])
        if length >= _OWN_WORDS or (length >= 3 and _length(ending) <= 5) or uses[ending] >= 3:
            yield link


def _overlapping(texts: list[str]) -> Iterator[Link]:
    """Texts that share four phrases, which are 70% of the shorter one's and half of the longer one's."""
    phrases = _phrases(texts)
    sizes, by_phrase = phrases.sum(axis=1), phrases.T.tocsr()
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        shared = (phrases[start : start + _ROWS_AT_ONCE] @ by_phrase).tocoo()
        kept = (shared.data >= 4) & (shared.row + start < shared.col)
        first, second, count = shared.row[kept] + start, shared.col[kept], shared.data[kept]
        shorter, longer = np.sort([sizes[first], sizes[second]], axis=0)
        near = (10 * count >= 7 * shorter) & (2 * count >= longer)
        yield from zip(first[near].tolist(), second[near].tolist(), strict=True)


def _phrases(texts: list[str]) -> sparse.csr_array:
    """A row for each text, with a one for each run of three words in it that is no stock phrase."""
    words = np.fromiter((xxh3_64_intdigest(word) for text in texts for word in text.encode().split()), np.uint64)
    rows = np.repeat(np.arange(len(texts)), [_length(text) for text in texts])
    odd, whole = np.uint64(0x9E3779B97F4A7C15), rows[:-2] == rows[2:]
    distinct, columns = np.unique(((words[:-2] * odd + words[1:-1]) * odd + words[2:])[whole], return_inverse=True)
    held = sparse.csr_array((np.ones(len(columns), bool), (rows[:-2][whole], columns)), (len(texts), len(distinct)))
    return held[:, held.sum(axis=0) <= _stock_above(len(texts))].astype(np.int32)
