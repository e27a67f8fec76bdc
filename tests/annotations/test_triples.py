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


KEPT, DRAFT = Triple("A", "b", "kept"), Triple("A", "b", "draft")


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_only_what_follows_the_thinking_counts(opening):
    thought = f"{opening}Perhaps {serialise([DRAFT])}, or not.\n</think>\n\n"
    assert parse_output(thought + serialise([KEPT])) == ((KEPT,), True)
    assert parse_output(thought + serialise([])) == ((), True)
    assert parse_output(thought + serialise([KEPT, DRAFT])[:-5]) == ((KEPT,), False)


def test_thinking_that_was_cut_off_gives_nothing():
    assert parse_output(f"<think>{serialise([DRAFT])}") == ((), False)


@pytest.mark.parametrize("span", ["a </think> b", "a } b", "{'Code': 'A', 'Sub-code': 'b', 'Span': 'c'} d", 'a "} b'])
def test_nothing_inside_a_span_ends_it_even_when_it_is_cut(span):
    whole = serialise([KEPT, last := Triple("A", "b", span)])
    assert parse_output(whole) == ((KEPT, last), True)
    for cut in range(len(serialise([KEPT])), len(whole) - 2):
        assert parse_output(whole[:cut]) == ((KEPT,), False)


@pytest.mark.parametrize(
    ("written", "span"),
    [
        ('{"Code": "A", "Sub-code": "b", "Span": "x y",}', "x y"),
        ('{"Code": "A", "Sub-code": "b", "Span": "x\ny"}', "x\ny"),
        ('{"Code": "A", "Sub-Code": "b", "Span": "x y"}', "x y"),
        ('{"code": "A", "sub_code": "b", "span": "x y"}', "x y"),
        ("{'Code': 'A', 'Sub-code': 'b', 'Span': \"can't }\"}", "can't }"),
        ('{Code: "A", Sub-code: "b", Span: "x, y"}', "x, y"),
        ('{"Code": "A" "Sub-code": "b" "Span": "x y"}', "x y"),
        ('{"Code": "A", "Sub-code": "b", "Span": "a "quoted" word"}', 'a "quoted" word'),
        ('{"Code": "A", "Sub-code": "b", "Span": "\\ud83d\\ude0a",}', "\U0001f60a"),
    ],
)
def test_near_json_is_mended_and_invalid_but_never_completed(written, span):
    start = serialise([KEPT])[:-2] + ", "
    assert parse_output(f"{start}{written}, {written}]}}") == ((KEPT, *[("A", "b", span)] * 2), False)
    for cut in range(len(written)):
        assert parse_output(start + written[:cut]).triples == (KEPT,)


@pytest.mark.parametrize(
    "piece", ["{'a': '", '{"a": "', '{"a": \\"', "{a: [", '"Span": "\\', "{ ", "{a:\u201c", '{"a": "" ', "<think>"]
)
def test_a_megabyte_of_near_json_is_invalid_and_empty(piece):
    """Quadratic time would take hours."""
    assert parse_output(piece * 150_000 + "}") == ((), False)


def test_the_mending_library_gets_only_short_texts(monkeypatch):
    monkeypatch.setattr("json_repair.repair_json", pytest.fail)
    assert parse_output("{'Span': " + "[" * 5000 + "}") == ((), False)


def test_a_span_that_is_never_closed_costs_only_its_own_triple():
    assert parse_output(serialise([DRAFT, KEPT]).replace('draft"', "draft")) == ((KEPT,), False)
