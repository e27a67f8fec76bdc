from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.example import Example
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import PredictConfig
from pvminer_fast.inference.drafts import Draft
from pvminer_fast.inference.exchange import Exchange
from pvminer_fast.inference.rows import Row

PROMPTER = Prompter(Codebook.load("pv-miner"), "{{ text }}")


def test_drafts_find_scaffolding_labels_and_copied_words_and_keep_no_word_of_a_message(tiny_qwen):
    chat, messages = ChatTokenizer.load(str(tiny_qwen)), read_messages("sample", PROMPTER.codebook)[:40]
    drafter = Exchange(chat.source, PROMPTER, PredictConfig(), skip_too_long=False).drafter()
    fixed, passes, fed, written = set(drafter.fixed), 0, 0, 0
    for example in chat.tokenize([Example("", PROMPTER.chat(one), serialise(one.triples)) for one in messages]):
        gold, draft, row = (
            example.answers[0].ids.tolist(),
            Draft(drafter, example.rest.tolist()),
            Row(9999, chat.stop_ids),
        )
        while not row.finished:
            guess, held = draft.propose(row.answer, 32, 0.4), len(row.answer)
            row.verify(guess, gold[held:], [0.0] * 33)
            passes, fed = passes + 1, fed + 1 + len(guess)
        assert row.answer == gold[:-1]
        draft.follow(row.answer)
        drafter.learn(draft.symbols)
        written += len(gold)
    assert written > 4 * passes and fed < 1.4 * written
    assert {symbol for context in drafter.guesses for symbol in context} <= fixed
