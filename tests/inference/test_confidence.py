import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.config import PredictConfig
from pvminer_fast.inference.confidence import Speller, confidences
from pvminer_fast.inference.local import LocalModel
from tests.annotations.support import answer
from tests.support.tiny import save_tiny_model, tiny_tokenizer

PROMPTER = Prompter(Codebook.load("pv-miner"), "{{ text }}")
HELLO, PAY = ("PartnershipPatient", "salutation", "Hello doctor"), ("SDOH", "EconomicStability", 'pay "😊"\nnow')
ANSWERS = {
    f"{HELLO[2]} {PAY[2]}": answer(HELLO, PAY),
    f"{PAY[2]}, {HELLO[2]} today": answer(PAY, PAY, HELLO),
    HELLO[2]: answer(*[HELLO] * 9)[:-2] + ",",
}
PLAIN, REPEAT, LOOP = ANSWERS


def prompt_of(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A tiny model that has just learnt `ANSWERS` by heart."""
    folder = save_tiny_model(tmp_path_factory.mktemp("tuned"), "qwen2")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, rows = torch.optim.Adam(model.parameters(), 0.01), []
    for text, reply in ANSWERS.items():
        ids = tokenizer.encode(reply + tokenizer.eos_token * (text != LOOP))
        rows.append((torch.tensor([prompt_of(tokenizer, text) + ids]), torch.tensor(ids)))
    for _ in range(500):
        steps = [model(ids[:, :-1]).logits[0, -len(wanted) :].log_softmax(-1) for ids, wanted in rows]
        logprobs = torch.cat([step.gather(1, wanted[:, None]) for step, (_, wanted) in zip(steps, rows, strict=True)])
        if logprobs.min() > math.log(0.6):
            model.save_pretrained(folder)
            return folder
        optimizer.zero_grad()
        logprobs.square().mean().sqrt().backward()
        optimizer.step()
    pytest.fail("The answers were not learnt.")


def reply_to(folder, text, constrained=True, **settings):
    ((_, reply),) = LocalModel(
        str(folder), PredictConfig(precision="fp32", constrained=constrained, **settings)
    ).replies([Message("1", text)], PROMPTER)
    return reply


def test_confidence_is_the_probability_of_a_triples_values(tuned):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tuned), AutoTokenizer.from_pretrained(tuned)
    text = ANSWERS[PLAIN]
    ids, offsets = (tokenizer(text, return_offsets_mapping=True)[name] for name in ("input_ids", "offset_mapping"))
    steps = model(torch.tensor([prompt_of(tokenizer, PLAIN) + ids[:-1]])).logits[0, -len(ids) :].softmax(-1).tolist()
    expected = {}
    for triple, values in ((HELLO, HELLO), (PAY, (*PAY[:2], r"pay \"😊\"\nnow"))):
        places = {text.index(value) + at for value in values for at in range(len(value))}
        tokens = [at for at, (start, stop) in enumerate(offsets) if places & set(range(start, stop))]
        expected[triple] = math.prod(steps[at][ids[at]] for at in tokens)
    free, constrained = (reply_to(tuned, PLAIN, constrained=choice) for choice in (False, True))
    assert free[:3] == (text, False, pytest.approx(expected, rel=1e-4))
    assert constrained[:2] == (text, False)
    assert all(expected[triple] < constrained.confidences[triple] < 1 for triple in expected)


def test_a_repeat_is_left_out_and_a_loop_is_cut_off(tuned):
    assert reply_to(tuned, REPEAT, constrained=False).output == ANSWERS[REPEAT]
    assert reply_to(tuned, REPEAT)[:2] == (answer(PAY, HELLO), False)
    assert reply_to(tuned, LOOP, max_new_tokens=1 << 20)[:2] == (answer(HELLO), True)


def test_a_cut_off_answer_closes_after_its_last_whole_triple(tuned):
    length = len(AutoTokenizer.from_pretrained(tuned).encode(ANSWERS[PLAIN]))
    assert reply_to(tuned, PLAIN, max_new_tokens=length)[:2] == (answer(HELLO, PAY), False)
    assert reply_to(tuned, PLAIN, max_new_tokens=length - 2)[:2] == (answer(HELLO), True)


def test_a_malformed_reply_has_confidences_for_what_can_be_read():
    tokenizer = tiny_tokenizer("qwen2").backend_tokenizer
    reply = (
        'Sure 😊 [{"Span": "x", "Sub-code": null, "Code": "y"}, {"Span": "\\q", "Code": "y"},'
        '{"Code":"j","Sub-code":"k","Span":"😊"}, {"Code": "j", "Sub-code": "k", "Span": "cut'
    )
    tokens = [tokenizer.encode("😊").ids[0], *tokenizer.encode(reply).ids]  # it starts with a quarter of a character
    text, offsets = Speller(tokenizer)(tokens)
    assert text == "\ufffd" + reply
    found = confidences(text, offsets, [math.log(0.5)] * len(tokens))
    assert found == pytest.approx({("y", "None", "x"): 0.5**2, ("j", "k", "😊"): 0.5**6})


@pytest.mark.parametrize(
    "written", ['{"Code": "j", "Sub-Code": "k", "Span": "x\ny",}', "{'Code': 'j', 'Sub-code': 'k', 'Span': 'x\\ny'}"]
)
def test_confidences_are_those_of_the_kept_triples_and_not_of_drafts(written):
    thought = "<think>" + answer(("j", "k", "x\ny"), ("j", "k", "draft")) + "</think>"
    text = thought + written
    logprobs = [math.log(0.1 if at < len(thought) else 0.5) for at in range(len(text))]
    found = confidences(text, [(at, at + 1) for at in range(len(text))], logprobs)
    assert found == pytest.approx({("j", "k", "x\ny"): 0.5 ** (5 + written.count("\\"))})
