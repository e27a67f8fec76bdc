import unicodedata

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.triples import locate
from tests.annotations.support import triple, write_jsonl


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("span", "before", "found", "after"),
    [
        ("ache", "A headache, an ", "ache", "."),
        ("pain", "painless, then ", "Pain", ""),
        ("5 mg", "25 mg or ", "5 mg", ""),
        ("ache", "A head", "ache", " only"),
        ("cafe", nfd("café or "), "cafe", ""),
        ("头痛", "我", "头痛", "了 头痛"),
        ("MRI", "做了", "MRI", "检查, MRI"),
        ("FIÈVRE élevée", "Une ", nfd("fièvre") + "\r\nélevée", "."),
        ("두통", nfd("심한 "), nfd("두통"), nfd("이")),
    ],
)
def test_whole_words_come_first_in_any_spelling(span, before, found, after):
    assert locate(span, before + found + after) == (len(before), len(before + found))


def test_a_gold_span_is_the_whole_word_and_not_a_piece_of_another(tmp_path):
    row = {"text": "Ok, I took it", "annotations": [triple("SocioEmotionalBehaviour", "None", "ok")]}
    (message,) = read_messages(write_jsonl(tmp_path / "a.jsonl", [row]), Codebook.load("pv-miner"))
    assert message.triples[0].span == "Ok"
