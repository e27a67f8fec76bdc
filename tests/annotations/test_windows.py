"""Long documents: cutting them, joining their windows' answers, and scoring them."""

import random
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import evaluate
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.windows import cut, windows
from pvminer_fast.config import ReadingConfig
from pvminer_fast.inference.predict import predict_file
from pvminer_fast.inference.votes import vote
from tests.annotations.support import answer, read_jsonl, triple, write_jsonl

BOOK = Codebook.model_validate({"codes": {"Pain": None, "Story": None}})
PROMPTER = Prompter(BOOK, "{{ text }}", window=400)
WORDS = ["it", "was", "a", "caf\u00e9", "day", "\U0001f60a", "and", "we", "went", "home"]
MARKED = re.compile(r"ouch|QQ[^Q]*(?:QQ|\Z)")


def document(sentences, seed=0):
    """Each `ouch` is a Pain, and each passage between QQs a Story of up to 20 sentences."""
    rng, parts, story_ends = random.Random(seed), [], -1
    for at in range(sentences):
        words = rng.choices([*WORDS, "ouch"] if at > story_ends else WORDS, k=rng.randint(3, 14))
        if story_ends < at < sentences - 30 and rng.random() < 0.05 and "ouch" not in words:
            words[0], story_ends = "QQ", at + rng.choice([1, 2, 20])
        parts.append(" ".join(words + ["QQ"] * (at == story_ends)) + rng.choice([". ", "? ", ".\r\n"]))
    text = "".join(parts)
    found = [
        triple("Pain" if one[0] == "ouch" else "Story", "None", one[0]) | {"start": one.start()}
        for one in MARKED.finditer(text)
    ]
    return {"id": f"d{seed}", "text": text, "annotations": found}


@dataclass
class Taught:
    """Answers each window with what training would teach for it."""

    row: dict
    samples: int = 0
    rule: str | float = "agreement"
    asked: list = field(default_factory=list)

    def identity(self):
        return "taught"

    def replies(self, messages, prompter):
        [gold] = read_messages([self.row], BOOK, reading=ReadingConfig(window=prompter.window))
        known = {one.text: one.triples for _, one in windows(gold, prompter.window)}
        for index, message in reversed(list(enumerate(messages))):
            self.asked.append(message.text)
            reply = Reply(answer(*known[message.text]), False, dict.fromkeys(known[message.text], 0.5))
            yield (
                index,
                vote([reply] * self.samples + [Reply(answer(), False)], BOOK, self.rule) if self.samples else reply,
            )


@pytest.mark.parametrize("seed", range(4))
def test_windows_overlap_end_at_sentences_and_keep_every_span_whole_somewhere(seed):
    row = document(300, seed)
    text, [message] = row["text"], read_messages([row], BOOK)
    plain = cut(text, 400)
    assert plain[0][0] == 0 and plain[-1][1] == len(text) and len(plain) < 1.6 * len(text) / 400
    assert all(stop - start <= 400 and text[start:stop].rstrip()[-1] in ".?" for start, stop in plain)
    assert all(start < following < stop for (start, stop), (following, _) in pairwise(plain))
    cut_up = list(windows(message, 400))
    assert any(len(one["Span"]) > 400 for one in row["annotations"])
    for one in row["annotations"]:
        end, wanted = one["start"] + len(one["Span"]), (one["Code"], "None", one["Span"])
        assert any(start <= one["start"] and end <= stop and wanted in own.triples for (start, stop), own in cut_up)
    assert all(own.text.count("ouch") == sum(one.code == "Pain" for one in own.triples) for _, own in cut_up)


@pytest.mark.parametrize(
    "text", ["x" * 1000, "word " * 200, "\u75bc\u3002" * 500, "a." + " " * 2000 + "b."], ids=range(4)
)
def test_a_text_without_sentences_or_spaces_is_covered_too(text):
    places = cut(text, 100)
    assert {at for start, stop in places for at in range(start, stop)} == set(range(len(text)))
    assert max(stop - start for start, stop in places) <= 100 and len(places) <= len(text) / 25


@pytest.mark.parametrize("seed", range(4))
def test_the_windows_answers_join_into_the_documents_own_with_no_doubles(seed, tmp_path):
    row = document(300, seed)
    data, output = write_jsonl(tmp_path / "data.jsonl", [row]), tmp_path / "out.jsonl"
    [found] = predict_file(Taught(row), data, PROMPTER, output).rows()
    assert [{key: one[key] for key in ("Code", "Sub-code", "Span", "start")} for one in found["triples"]] == row[
        "annotations"
    ]
    assert all(one["valid"] and one["confidence"] == 0.5 for one in found["triples"])
    assert evaluate(data, output, BOOK).mean_f1 == 1
    before = output.read_bytes()
    predict_file(again := Taught(row), data, PROMPTER, output)
    assert not again.asked and output.read_bytes() == before


def test_a_documents_stored_samples_are_voted_on_again_window_by_window(tmp_path):
    row = document(40)
    data, output = write_jsonl(tmp_path / "data.jsonl", [row]), tmp_path / "out.jsonl"
    predict_file(Taught(row, samples=3), data, PROMPTER, output)
    assert [one["confidence"] for one in read_jsonl(output)[0]["triples"]] == [0.75] * len(row["annotations"])
    predict_file(again := Taught(row, samples=3, rule=0.9), data, PROMPTER, output)
    assert not again.asked and read_jsonl(output)[0]["triples"] == []


def test_in_a_very_long_document_the_right_words_in_the_wrong_place_are_wrong():
    text = "ouch. " + "we went home. " * 1000 + "ouch."
    gold, elsewhere = (
        [{"id": "d", "text": text, "annotations": [triple("Pain", "None", "ouch") | {"start": at}]}]
        for at in (0, len(text) - 5)
    )
    assert (evaluate(gold, gold, BOOK).mean_f1, evaluate(gold, elsewhere, BOOK).mean_f1) == (1, 0)
    assert evaluate(gold, elsewhere, BOOK).messages == 1


def test_a_short_message_is_its_own_window():
    [message] = read_messages([document(2)], BOOK)
    assert list(windows(message, 400)) == [((0, len(message.text)), message)]
    assert len(list(windows(replace(message, text="a. " * 200), None))) == 1
