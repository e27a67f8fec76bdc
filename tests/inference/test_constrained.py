import json
import random
from unicodedata import normalize

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference.constrained import ConstrainedRow, Grammars, log
from pvminer_fast.inference.decoding import Decoder
from pvminer_fast.inference.exchange import Exchange
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import predict
from pvminer_fast.inference.rows import Request
from tests.annotations.support import MARKER, answer, read_jsonl, write_jsonl
from tests.support.tiny import CORPUS, QWEN2, save_tiny_model

ODD = 'say "no" \\ 😊'
BOOK = Codebook(codes={"Ask": {"direction": "N", "sub_codes": ["a", "ab", ODD]}, "Tell": {"direction": "Y"}, "A": {}})
ALLOWED = {"N": {("Ask", "a"), ("Ask", "ab"), ("Ask", ODD), ("A", "None")}, "Y": {("Tell", "None"), ("A", "None")}}
PROMPTER = Prompter(BOOK, "{{ text }}")
PIECES = [
    *'"\\\n\r\t /{}\x00\x1f\x7f\xa0\u2028\ufffd😊é痛',
    "e\u0301",
    "👩‍⚕️",
    '"}]}',
    "\\n",
    "\\u0041",
    "<|im_end|>",
    " pay",
]


def sentencepiece(prepended_by):
    """Spells a space as U+2581, puts one before the text, and falls back on bytes, as Mistral's tokenizer does."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<|im_end|>", "<|im_start|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, special_tokens=special))
    stored = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps(stored | {"added_tokens": stored["added_tokens"][:2]}))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if prepended_by == "normalizer":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0], chat_template=QWEN2)


@pytest.fixture(scope="module", params=["qwen2", "llama", "metaspace", "normalizer"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param in ("qwen2", "llama"):
        return str(save_tiny_model(folder, request.param, tie_word_embeddings=False))
    save_tiny_model(folder, "llama", vocab_size=400)
    sentencepiece(request.param).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def warnings(monkeypatch):
    """The messages that the decoder warns of."""
    places = []
    monkeypatch.setattr(log, "warning", lambda _, place: places.append(place))
    return places


def local(folder, limit, **options):
    return LocalModel(str(folder), PredictConfig(max_new_tokens=limit, constrained=True), **options)


def awkward_messages(count):
    rng = random.Random(0)
    texts = ["".join(rng.sample(["x", *rng.choices(PIECES, k=6)], 7)) for _ in range(count)]
    texts += [f"{mark}\n{mark}" + " " * spaces for mark in '"\\😊' for spaces in range(count // 4)]
    return [Message(str(at), text, direction="YN"[at % 2]) for at, text in enumerate(texts)]


def with_query(folder, query, **columns):
    """A message in the authors' layout."""
    return read_messages(write_jsonl(folder / "query.jsonl", [{"query": query, **columns}]), None)[0]


def taught(chat, text):
    """The tokens that training teaches for an answer, without the end of turn."""
    (example,) = chat.tokenize([Example("1", ({"role": "user", "content": "Hi"},), text, ())])
    return example.answers[0].ids[:-1].tolist()


@pytest.mark.parametrize("limit", [1, 50, 160])
def test_a_random_model_writes_only_valid_answers(model, limit, warnings):
    messages, spans = awkward_messages(32), ""
    sampling = LocalModel(model, PredictConfig(max_new_tokens=limit, constrained=True, samples=1))
    replies = [*local(model, limit).replies(messages, PROMPTER), *sampling.replies(messages, PROMPTER)]
    for message, reply in ((messages[at], reply) for at, reply in replies):
        triples = [(one["Code"], one["Sub-code"], one["Span"]) for one in json.loads(reply.output)["results"]]
        assert len(set(triples)) == len(triples)
        assert list(reply.confidences) == triples
        for code, sub_code, span in triples:
            assert (code, sub_code) in ALLOWED[message.direction]
            assert span and span == span.strip() and span in message.text
            spans += span
    assert not warnings
    assert limit > 1 or all(reply.cut_off for _, reply in replies)
    assert limit < 160 or set(spans) >= set('"\\😊')


def test_forced_tokens_are_the_ones_that_training_teaches(model):
    chat, book = ChatTokenizer.load(model), Codebook.load("pv-miner")
    texts = [message.text.replace("<|im_end|>", "") for message in awkward_messages(20)]
    awkward = [Message("", text, (Triple("SDOH", "EconomicStability", text),)) for text in map('"{}😊'.format, texts)]
    grammars, forced, total = Grammars(chat, book), 0, 0
    for message in [*read_messages("sample", book)[:40], *awkward]:
        matcher, left = grammars.matcher(message), taught(chat, answer(*message.triples))
        total += len(left)
        while left:
            tokens = matcher.compute_ff_tokens()
            forced += len(tokens)
            assert tokens == left[: len(tokens)]
            assert tokens or matcher.compute_logit_bias()[left[0]]
            assert matcher.consume_tokens(tokens or left[:1])
            left = left[len(tokens) or 1 :]
        assert matcher.is_accepting()
    assert forced > total / 3


def test_the_grammar_allows_exactly_the_trimmed_pieces_under_allowed_labels(tiny_qwen, tmp_path):
    chat, text = ChatTokenizer.load(str(tiny_qwen)), 'a\\n "b"\n\xa0😊\\ \n'
    grammars = Grammars(chat, BOOK)

    def allows(message, reply):
        matcher = grammars.matcher(message)
        return matcher.consume_tokens(taught(chat, reply)) and matcher.is_accepting()

    pieces = {text[start:stop] for stop in range(len(text) + 1) for start in range(stop + 1)}
    for span in pieces | {"A", "ab", "a\n", "\\\\", "😋"}:
        wanted = span in pieces and span.strip() == span != ""
        assert allows(Message("", text), answer(("A", "None", span))) == wanted, span
    for direction in ("Y", "N"):
        for labels in {*ALLOWED["Y"], *ALLOWED["N"], ("Ask", "None"), ("Tell", "a"), ("B", "None")}:
            wanted = labels in ALLOWED[direction]
            assert allows(Message("", text, direction=direction), answer((*labels, "b"))) == wanted
    assert allows(with_query(tmp_path, "Label: pain"), answer(("A", "None", "pain")))
    assert not allows(with_query(tmp_path, "Label: pain", context="pain"), answer(("A", "None", "Label")))
    long = " ".join(f"word{number}" for number in range(5000))
    assert allows(Message("", long), answer(("A", "None", long[-100:].strip()), ("A", "None", "word7 word8")))


@given(st.text('ae "\u0301\u0316\u0323\xe9\u212b\u0958\u1100\u1161', min_size=1, max_size=8), st.data())
@settings(derandomize=True, database=None, max_examples=200, deadline=None)
def test_a_span_of_composed_text_is_restored_to_a_piece_of_the_message(text, data):
    composed, choices = normalize("NFC", f"{text} a"), Choices([("e\u0301", "None")], f"{text} a")
    start = data.draw(st.sampled_from([at for at, character in enumerate(composed) if character != " "]))
    span = composed[start : data.draw(st.integers(start + 1, len(composed)))].strip()
    found = choices.restore(Triple("\xe9", "None", span))
    assert found.code == "e\u0301" and found.span.strip() and found.span in choices.text
    assert choices.restore(Triple("\xe9", "None", composed.strip())).span == choices.text.strip()


@pytest.mark.parametrize("drafts", [False, True])
def test_bulk_feeding_equals_masking_every_step_of_the_plain_model(model, device, drafts):
    chat, messages = ChatTokenizer.load(model), awkward_messages(4)
    plain, ours = (AutoModelForCausalLM.from_pretrained(model).to(device) for _ in range(2))
    grammars, instruction = Grammars(chat, BOOK), list(range(20, 50))
    prompts = [list(range(60, 61 + 3 * at)) for at in range(len(messages))]
    rows = [ConstrainedRow(grammars, message, 90) for message in messages]
    drafter = Exchange(chat.source, PROMPTER, PredictConfig(), skip_too_long=False).drafter() if drafts else None
    decoder = Decoder(ours, 3, drafter=drafter)
    list(
        decoder.decode(
            Request(0, np.array(instruction), np.array(one), [row]) for one, row in zip(prompts, rows, strict=True)
        )
    )
    for row, prompt, message in zip(rows, prompts, messages, strict=True):
        ids, matcher = torch.tensor([instruction + prompt + row.answer], device=device), grammars.matcher(message)
        steps = plain(ids).logits[0, -len(row.answer) - 1 : -1, : grammars.tokens.vocab_size].detach().cpu()
        for logits, token, logprob in zip(steps, row.answer, row.logprobs, strict=True):
            masked = logits.masked_fill(torch.tensor(list(matcher.compute_logit_bias())) == 0, -torch.inf)
            assert (masked.argmax(), masked.log_softmax(0)[token]) == (token, pytest.approx(logprob, abs=1e-4))
            matcher.consume_token(token)
    assert decoder.counts["passes"] <= sum(logprob < 0 for row in rows for logprob in row.logprobs)
    assert decoder.counts["passes"] < sum(len(row.answer) for row in rows) / 3
    assert bool(decoder.counts["drafted"]) == drafts


def test_constrained_samples_are_valid_and_do_not_depend_on_drafts(model):
    messages, found = awkward_messages(4), []
    for drafts in (False, True):
        settings = PredictConfig(max_new_tokens=70, constrained=True, samples=3, drafts=drafts, precision="fp32")
        replies = dict(LocalModel(model, settings).replies(messages, PROMPTER))
        found.append([[sample.output for sample in replies[at].samples] for at in range(len(messages))])
    assert found[0] == found[1] and any(len(set(samples)) > 1 for samples in found[0])
    for message, samples in zip(messages, found[0], strict=True):
        for one in (one for sample in samples for one in json.loads(sample)["results"]):
            assert (one["Code"], one["Sub-code"]) in ALLOWED[message.direction] and one["Span"] in message.text


def test_a_full_context_or_a_direction_without_codes_gives_an_answer_too(tmp_path):
    folder = str(save_tiny_model(tmp_path, "mistral", max_position_embeddings=24))
    prompter = Prompter(Codebook(codes={"Tell": {"direction": "Y"}}), "{{ text }}")
    messages = [Message("", "x" * 30), Message("", "x" * 4), Message("", "x", direction="N")]
    replies = dict(local(folder, 99, skip_too_long=True).replies(messages, prompter))
    assert [replies[at][:2] for at in range(3)] == [(answer(), True), (answer(), True), (answer(), False)]


def test_a_reply_that_cannot_go_on_is_cut_off_with_a_warning(tiny_llama, warnings, capfd):
    messages = [Message("", "\x01" * count, place="row 7") for count in range(1, 9)]  # no Span is a control character
    replies = dict(local(tiny_llama, 60).replies([*messages, Message("", MARKER)], PROMPTER))
    assert {replies[at].output for at in range(8)} == {answer()}
    assert warnings == ["row 7"] * sum(replies[at].cut_off for at in range(8)) != []
    assert "Zebulon" not in "".join(capfd.readouterr())


def test_a_reply_is_kept_only_under_the_same_constraints(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": "Hello", "TO_PAT_YN": direction} for direction in "YN"])
    constrained, output = local(tiny_llama, 80), tmp_path / "out.jsonl"
    first = predict(constrained, data, PROMPTER, output)
    assert len({row["key"] for row in read_jsonl(output)}) == 2
    constrained.replies = pytest.fail
    assert predict(constrained, data, PROMPTER, output) == first
    free = LocalModel(str(tiny_llama), PredictConfig(max_new_tokens=80))
    for other, book in ((free, BOOK), (constrained, Codebook(codes=["A"]))):
        with pytest.raises(UserError, match="--overwrite"):
            predict(other, data, Prompter(book, "{{ text }}"), output)
