import json
from collections import Counter
from pathlib import Path

import pytest
import yaml

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.confusions import Confusions, count_confusions
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.pairs import PairBuilder
from pvminer_fast.annotations.tables import DATA_FOLDER
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER, SHARED, needs_shared

BOOK = Codebook.load("pv-miner")
DRAWS = 4000


def triples(text):
    return [tuple(item.values()) for item in json.loads(text)["results"]]


def assert_rates(drawn, weights):
    """Each share is within four standard errors of its weight's share."""
    counts, total = Counter(drawn), sum(weights.values())
    assert counts.keys() == weights.keys()
    for key, weight in weights.items():
        share = weight / total
        assert counts[key] / DRAWS == pytest.approx(share, abs=4 * (share * (1 - share) / DRAWS) ** 0.5)


def draw(kind, confusions, *gold):
    builder = PairBuilder(BOOK, confusions, [kind])
    messages = (Message(str(index), "one two three", tuple(map(Triple._make, gold)), "N") for index in range(DRAWS))
    return [triples(builder.rejected(message)[kind]) for message in messages]


def public(name):
    folder = SHARED / "data" / name
    return pytest.param(folder / "train.jsonl", folder / "codebook.yaml", marks=needs_shared, id=name)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    ("data", "book"), [("sample", DATA_FOLDER / "pv-miner.yaml"), public("phee"), public("persuasion")]
)
def test_every_rejected_answer_is_valid_distinct_verbatim_and_one_edit_away(data, book, counted):
    codes, codebook = yaml.safe_load(book.read_text())["codes"], Codebook.load(book)
    rows = [list(codebook.codes), [*codebook.sub_codes, "None"]]
    code, sub_code = ({gold: {other: 1 for other in row if other != gold} for gold in row} for row in rows)
    builder = PairBuilder(codebook, Confusions(code=code, sub_code=sub_code) if counted else None)
    for message in read_messages(data, codebook):
        gold, built = list(message.triples), {kind: triples(text) for kind, text in builder.rejected(message).items()}
        assert list(built) == ["confusion"] * (len(gold) > 0) + ["missing"] * (len(gold) > 1) + ["extra"]
        assert len({frozenset(answer) for answer in [gold, *built.values()]}) == len(built) + 1
        for code, sub_code, span in (one for answer in built.values() for one in answer):
            assert sub_code in (codes[code].get("sub_codes") or ["None"])
            assert codes[code].get("direction") in (None, message.direction)
            assert span in message.text
        if gold:
            assert [one[2] for one in built["confusion"]] == [one.span for one in gold]
            assert sum(one != other for one, other in zip(gold, built["confusion"], strict=True)) == 1
        (extra,) = (one for one in built["extra"] if one not in gold)
        assert f" {' '.join(extra[2].split())} " in f" {' '.join(message.text.split())} "
        later = [message.text.find(one.span) > message.text.find(extra[2]) for one in gold]
        assert built["extra"].index(extra) == [*later, True].index(True)


def test_wrong_labels_are_drawn_at_the_counted_rates_within_the_direction():
    confusions = Confusions(
        code={"PartnershipPatient": {"CareCoordinationPatient": 3, "PartnershipProvider": 50}},
        sub_code={
            "signoff": {"salutation": 5, "SeekingApproval": 2, "MakeDecision": 50},
            "alignment": {"connection": 9},
        },
    )
    drawn = draw("confusion", confusions, ("PartnershipPatient", "signoff", "one"))
    assert_rates(
        [answer[0][:2] for answer in drawn],
        {
            ("CareCoordinationPatient", "None"): 3,
            ("PartnershipPatient", "salutation"): 5,
            ("SharedDecisionPatient", "SeekingApproval"): 2,
        },
    )


def test_without_counts_a_uniform_triple_gets_a_sibling_or_else_another_code():
    gold = [("SharedDecisionPatient", "ExploreOptions", "one"), ("SocioEmotionalBehaviour", "None", "two")]
    changed = [next(one for one in answer if one not in gold) for answer in draw("confusion", None, *gold)]
    assert_rates(
        [sub_code if span == "one" else code for code, sub_code, span in changed],
        dict.fromkeys(["SeekingApproval", "ApprovalofDecision/Reinforcement"], 2)
        | dict.fromkeys(["PartnershipPatient", "SDOH", "SharedDecisionPatient", "CareCoordinationPatient"], 1),
    )


def test_an_extra_code_is_drawn_as_often_as_it_was_wrongly_given():
    counts = {"SDOH": {"PartnershipPatient": 1, "PartnershipProvider": 9}, "PartnershipPatient": {"SDOH": 3}}
    assert_rates(
        [answer[0][0] for answer in draw("extra", Confusions(code=counts))], {"PartnershipPatient": 1, "SDOH": 3}
    )


def test_an_extra_span_never_comes_from_the_instruction():
    gold = (Triple("SDOH", "EconomicStability", "no money"),)
    message = Message("1", "", gold, query_blocks=("A long instruction. Message: I have no money",))
    for seed in range(20):
        assert {one[2] for one in triples(PairBuilder(BOOK, seed=seed).rejected(message)["extra"])} == {"no money"}


def test_the_seed_alone_fixes_a_messages_pairs():
    messages = read_messages("sample", BOOK)
    first = [*map(PairBuilder(BOOK, seed=1).rejected, messages)]
    assert first == [*map(PairBuilder(BOOK, seed=1).rejected, reversed(messages))][::-1]
    assert first != [*map(PairBuilder(BOOK, seed=2).rejected, messages)]


def test_confusions_match_exact_triples_then_exact_spans_then_overlaps():
    gold = [
        Triple("PartnershipPatient", "signoff", "thanks"),
        Triple("PartnershipPatient", "Appreciation/Gratitude", "thanks"),
        Triple("SDOH", "EconomicStability", "no money for the bus"),
        Triple("SDOH", "NeighborhoodAndBuiltEnvironment", "the bus"),
        Triple("SDOH", "SocialAndCommunityContext", "my son"),
    ]
    predicted = [
        Triple("PartnershipPatient", "salutation", "thanks"),
        gold[0],
        Triple("CareCoordinationPatient", "None", "the bus"),
        Triple("SDOH", "HealthCareAccessAndQuality", "No money"),
        Triple(MARKER, MARKER, "my son"),
        Triple("SDOH", "EconomicStability", "unmatched"),
    ]
    assert count_confusions([(gold, predicted)] * 2, BOOK) == Confusions(
        code={"SDOH": {"CareCoordinationPatient": 2}},
        sub_code={
            "Appreciation/Gratitude": {"salutation": 2},
            "NeighborhoodAndBuiltEnvironment": {"None": 2},
            "EconomicStability": {"HealthCareAccessAndQuality": 2},
        },
    )


def test_stored_confusions_open():
    stored = Confusions.load(Path(__file__).with_name("stored") / "confusions-1.json", BOOK)
    assert (stored.code, stored.sub_code) == ({"SDOH": {"PartnershipPatient": 2}}, {"signoff": {"salutation": 1}})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format_version": 2, "new": 1}', "format version 2"),
        ('{"code": {"SDOH": {"Event": 1}}}', "outside the codebook"),
        ('{"id": 1, "output": ""}', "not a confusions file"),
    ],
)
def test_other_confusions_are_refused(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=cause):
        Confusions.load(tmp_path / "a.json", BOOK)
