import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pvminer_fast.annotations.triples import Triple, locate, parse_output, serialise

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
triples = st.lists(st.builds(Triple, st.text(), st.text(min_size=1), st.text()), max_size=4)


def test_an_answer_is_one_line_with_its_keys_in_order():
    written = serialise([Triple("SDOH", "None", 'caf\u00e9 "x"\n')])
    assert written == '{"results": [{"Code": "SDOH", "Sub-code": "None", "Span": "caf\u00e9 \\"x\\"\\n"}]}'


@seeded
@given(triples)
def test_any_answer_reads_back(written):
    assert parse_output(serialise(written)) == (tuple(written), True)


@seeded
@given(triples, st.data())
def test_a_cut_off_answer_gives_its_complete_triples(written, data):
    whole = serialise(written)
    cut = data.draw(st.integers(0, len(whole) - 1))
    complete = [count for count in range(len(written) + 1) if count == 0 or len(serialise(written[:count])) - 2 <= cut]
    assert parse_output(whole[:cut]) == (tuple(written[: max(complete)]), False)


@seeded
@given(st.lists(st.sampled_from(['{"results": ', '"Code"', '"Span"', '"Sub-code"', *'{}[]:,"\\1', "null", "\ud83d"])))
def test_any_output_can_be_read(pieces):
    assert all(isinstance(value, str) for found in parse_output("".join(pieces)).triples for value in found)


@pytest.mark.parametrize(
    "output",
    ["[" * 100_000, '{"a' * 100_000, '\\"{""' * 200_000, "9" * 10_000, '{"results": 3}', '{"results": [1]}'],
    ids=range(6),
)
def test_hostile_output_is_invalid_and_empty(output):
    assert parse_output(output) == ((), False)


def test_a_fenced_answer_with_reordered_keys_is_read_but_not_valid():
    inner = json.dumps({"results": [{"Span": "a {b}", "Sub-code": None, "Code": "X"}]}, indent=2)
    assert parse_output(f"Sure {{here}}:\n```json\n{inner}\n```") == ((Triple("X", "None", "a {b}"),), False)


@pytest.mark.parametrize(
    ("span", "found"),
    [("can't", "can\u2019t"), ("pay  the", "pay\nthe"), ("BILL", "bill"), ("cafe\u0301", "caf\u00e9"), ("(a", "(a")],
)
def test_a_retyped_span_is_found(span, found):
    text = "I can\u2019t pay\nthe bill (a caf\u00e9)"
    assert text[slice(*locate(span, text))] == found


def test_a_span_is_found_after_letters_that_change_length_with_their_case():
    assert locate("\u03bf\u03c2 X", " \u0130\u0130  \u039f\u03a3\u00a0 x ") == (5, 10)


def test_the_verbatim_place_wins_and_an_absent_span_has_none():
    assert [locate(span, "Pain, pain") for span in ("pain", "ache", " ")] == [(6, 10), None, None]
