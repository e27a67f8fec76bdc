"""Scores on text and codebooks that the paper's protocol did not have in mind."""

import json
import unicodedata

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import count_confusions
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.metrics import score
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.commands.tables import print_evaluation
from pvminer_fast.pipeline.comparison import Comparison, Trial
from pvminer_fast.pipeline.comparison_views import as_markdown, as_svg
from tests.annotations.support import answer

FLAT = Codebook(codes=["Pain", "Sleep"])


def labelled(text, gold, predicted):
    return Message(text, text, (Triple("Pain", "None", gold),)), Reply(answer(("Pain", "None", predicted)), False)


@pytest.mark.parametrize(("stored", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_both_forms_of_an_accent_are_one_text(stored, written):
    gold, given = (
        Triple(*(unicodedata.normalize(form, one) for one in ("Santé", "Fièvre", "très élevée")))
        for form in (stored, written)
    )
    book = Codebook(codes={gold.code: {"sub_codes": [gold.sub_code]}, "Other": {}})
    message, wrong = Message("1", f"Elle est {gold.span}.", (gold,)), Triple("Other", "None", "Elle")
    found = score([message], [Reply(answer(given), False)], book)
    assert [one.f1 for one in found.metrics.values()] == [1] * 4
    assert (found.rates.valid_labels, found.rates.verbatim_spans) == (1, 1)
    assert score([message], [Reply(answer(given, wrong), False, {given: 0.9, wrong: 0.1})], book).confidence_auroc == 1
    assert count_confusions([([gold], [wrong._replace(span=given.span)])], book).code == {gold.code: {"Other": 1}}


def test_without_sub_codes_their_score_is_null_a_dash_and_out_of_the_mean(capsys):
    message, reply = labelled("My knee hurts", "knee hurts", "knee hurts")
    found = score([message], [reply], FLAT, [reply])
    stored = json.loads(found.model_dump_json())
    assert [stored["sub_code"][name] for name in ("precision", "recall", "f1", "interval", "macro_f1")] == [None] * 5
    assert (stored["against_baseline"]["sub_code"], found.mean_f1) == (None, 1)
    print_evaluation(found, per_class=True)
    shown = capsys.readouterr().out
    assert ["Sub-code", *"-----"] in [line.split() for line in shown.splitlines()]
    assert "The Sub-code score does not apply" in shown


@pytest.mark.parametrize(("gold", "predicted"), [("膝盖很痛", "很痛"), ("ひざが痛い", "痛い"), ("ปวดเข่ามาก", "ปวดเข่า")])
def test_the_span_score_says_when_there_are_no_words_to_compare(gold, predicted):
    unspaced, spaced = labelled(gold, gold, predicted), labelled("무릎이 아파요", "무릎이 아파요", "아파요")
    found = score(*zip(unspaced, strict=True), FLAT)
    assert (found.span.f1, found.mean_f1) == (None, 1 / 2)
    assert "does not apply" in found.span.note
    mixed = score(*zip(unspaced, spaced, spaced, strict=True), FLAT).span
    assert (mixed.f1, "1 of 3 gold Spans" in mixed.note) == (2 / 3, True)
    assert score(*zip(spaced, strict=True), FLAT).span.note is None


def test_a_comparison_has_dashes_and_opens_again(tmp_path):
    arms = {"sft": labelled("It hurts", "hurts", "It"), "dpo": labelled("It hurts", "hurts", "hurts")}
    found = Comparison.of({0: {arm: {"test": Trial.of([one], [reply], FLAT)} for arm, (one, reply) in arms.items()}})
    assert "| dpo | 100.0 | - | 100.0 | 100.0 |" in as_markdown(found)
    assert "| dpo | +0.0 (+0.0 to +0.0) | - | +100.0" in as_markdown(found)
    assert "does not apply" in as_svg(found)
    (path := tmp_path / "comparison.json").write_text(found.as_json())
    assert Comparison.load(path).splits["test"].arms["dpo"]["sub_code"] is None
