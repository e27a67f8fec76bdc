"""Grammar, samples and confidences through an endpoint."""

import math
from itertools import combinations

import llguidance
import pytest
from llguidance.gbnf_to_lark import gbnf_to_lark

import pvminer_fast
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.errors import UserError
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.served_grammar import gbnf, kept_to
from tests.annotations.support import MARKER, answer
from tests.inference.test_endpoint import completion, serve

LABELS = ("SDOH", "EconomicStability")
RENT, CAFE = (*LABELS, "rent"), (*LABELS, "caf\xe9")
TEXT = f"{MARKER} rent caf\xe9"


def predict(respond, texts=(TEXT,), **options):
    with serve(respond) as url:
        return pvminer_fast.predict("m", texts, endpoint=url, codebook="pv-miner", template="{{ text }}", **options)


def test_the_gbnf_allows_exactly_the_pieces_of_the_message():
    text = ' a"b\\ \U0001f60a\n\xe9a '
    grammar = gbnf_to_lark(gbnf(Choices([("A", 'b "c"'), ("D", "e")], text)))

    def allows(*triples):
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
        return matcher.consume_tokens(list(answer(*triples).encode())) and matcher.is_accepting()

    pieces = {text[start:stop] for start, stop in combinations(range(len(text) + 1), 2)}
    for span in pieces | {piece[::-1] for piece in pieces} | {"", "ab"}:
        assert allows(("D", "e", span)) == (span in pieces and span == span.strip())
    assert allows()
    assert allows(("A", 'b "c"', "a"), ("D", "e", "b"))
    assert not allows(("A", "e", "a"))


def test_a_reply_that_is_cut_anywhere_closes_after_its_last_whole_triple():
    triples = [RENT, (*LABELS, 'a "}, b'), RENT, CAFE]
    choices, whole = Choices([LABELS], TEXT + ' a "}, b'), answer(*triples)
    for size in range(len(whole) + 1):
        kept = [one for at, one in enumerate(triples) if len(answer(*triples[: at + 1])) - len("]}") <= size]
        assert kept_to(choices, Reply(whole[:size], True)) == Reply(answer(*dict.fromkeys(kept)), True), size


def test_each_request_carries_its_messages_grammar_for_both_servers():
    seen = []
    (row,) = predict(
        lambda _, request, __: seen.append(request) or completion(" " + answer(RENT, RENT)), constrained=True
    )
    choices = Choices.of(Message("", TEXT), Codebook.load("pv-miner"))
    assert (seen[0]["grammar"], seen[0]["structured_outputs"]) == (gbnf(choices), {"grammar": choices.grammar()})
    assert row["output"] == answer(RENT)
    assert row["key"] != predict(lambda *_: completion(""))[0]["key"]


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (completion(TEXT), "breaks the grammar"),
        (completion(TEXT, "length"), "breaks the grammar"),
        (completion(answer((*LABELS, "absent"))), "breaks the grammar"),
        (completion(answer(("SDOH", "signoff", "rent"))), "breaks the grammar"),
        (completion(answer(RENT)[:-1]), "breaks the grammar"),
        ((400, {"error": TEXT}), "may not take the grammar"),
    ],
)
def test_a_server_that_ignores_or_refuses_the_grammar_is_an_error(response, said):
    with pytest.raises(UserError, match=said) as caught:
        predict(lambda *_: response, constrained=True)
    assert MARKER not in str(caught.value)


def test_samples_have_seeds_of_their_own_that_repeat_and_are_voted_on():
    def seeds(texts, seed):
        seen, replies = [], [answer(CAFE), answer(RENT, CAFE), answer(RENT), answer(RENT)] * len(texts)

        def respond(_, request, __):
            seen.append(request)
            return completion(replies[len(seen) - 1])

        row = predict(respond, texts, samples=4, seed=seed, temperature=0.5, batch_size=1)[-1]
        assert [sample["output"] for sample in row["samples"]] == replies[:4]
        assert [(one["Span"], one["confidence"]) for one in row["triples"]] == [("rent", 0.75), ("caf\xe9", 0.5)]
        assert {(one["temperature"], one["top_p"], one["top_k"], one["min_p"]) for one in seen} == {(0.5, 1, 0, 0)}
        return [request["seed"] for request in seen]

    both = seeds(["other", TEXT], 1)
    assert both[4:] == seeds([TEXT], 1)
    assert len({*both, *seeds([TEXT], 2)}) == 12


def test_a_confidence_is_the_product_over_the_tokens_of_the_values():
    pieces = [b'{"results": [{"Code": "', b"SDOH", b'", "Sub-code": "', b"Economic", b"Stability", b'", "Span": "']
    pieces += [b"caf", b"\xc3", b"\xa9", b'"}]}', b"<|end|>"]
    tokens = [{"token": "?", "bytes": list(piece), "logprob": -(2**at) / 1000} for at, piece in enumerate(pieces)]

    def confidence(logprobs):
        status, body = completion(answer(CAFE))
        body["choices"][0]["logprobs"] = logprobs
        return predict(lambda *_: (status, body))[0]["triples"][0]["confidence"]

    assert confidence({"content": tokens}) == pytest.approx(math.exp(-sum(2**at for at in (1, 3, 4, 6, 7, 8)) / 1000))
    for unusable in (None, {"content": tokens[:7]}, {"content": [one | {"logprob": None} for one in tokens]}):
        assert confidence(unusable) is None


def test_a_server_without_log_probs_is_asked_for_them_once():
    asked = []

    def respond(_, request, __):
        asked.append("logprobs" in request)
        return (400, {"error": "logprobs is not supported"}) if asked[-1] else completion(answer(RENT))

    rows = predict(respond, [TEXT, "rent"], batch_size=1)
    assert (asked, [row["output"] for row in rows]) == ([True, False, False], [answer(RENT)] * 2)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"samples": 2, "extra_body": {"seed": 1}}, "`seed` together with --samples"),
        ({"constrained": True, "extra_body": {"grammar": ""}}, "`grammar` together with --constrained"),
        ({"retries": -1}, "--retries"),
        ({"timeout": 0}, "--timeout"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, said):
    with serve(lambda *_: None) as url, pytest.raises(UserError, match=said):
        Endpoint(url, "m", **settings)
