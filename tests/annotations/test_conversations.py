"""Ready-made pairs in the layouts that other trainers read."""

import pandas
import pytest

from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.batching.dataset import load_examples
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from tests.annotations.support import write_jsonl

ASK, YES, NO = "Is the lab open?", "Until six.", "Shut."
USER, SYSTEM = {"role": "user", "content": ASK}, {"role": "system", "content": "Be kind."}
EARLIER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SIDES = {"chosen": YES, "rejected": NO}
TRANSCRIPT = f"\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: {ASK}\n\nAssistant:"


def said(text):
    return {"role": "assistant", "content": text}


def in_parts(turn):
    return [turn | {"content": [{"type": "text", "text": part} for part in (turn["content"][:2], turn["content"][2:])]}]


def read(path, objective="dpo", *overrides):
    return list(read_examples(path, load_config("demo", [f"objective.name={objective}", *overrides])))


LAYOUTS = {
    "system": ({"system": "Be kind.", "prompt": ASK, **SIDES}, (SYSTEM, USER)),
    "orca": ({"system": "", "question": ASK, **SIDES}, (USER,)),
    "alpaca": (
        {"instruction": "Answer.", "input": ASK, "history": [["Hi", "Hello"]], **SIDES},
        (*EARLIER, {"role": "user", "content": f"Answer.\n{ASK}"}),
    ),
    "hh": ({side: f"{TRANSCRIPT} {text}" for side, text in SIDES.items()}, (*EARLIER, USER)),
    "hh with a prompt": ({"prompt": TRANSCRIPT, **SIDES}, (*EARLIER, USER)),
    "sharegpt": (
        {"conversations": [{"from": "system", "value": "Be kind."}, {"from": "human", "value": ASK}]}
        | {side: {"from": "gpt", "value": text} for side, text in SIDES.items()},
        (SYSTEM, USER),
    ),
    "axolotl": ({"messages": [USER], "chosen": said(YES), "rejected": said(NO)}, (USER,)),
    "swift": ({"messages": [USER, said(YES)], "rejected_response": NO}, (USER,)),
    "swift's columns": ({"query": ASK, "response": YES, "rejected_response": NO}, (USER,)),
    "parts": ({"prompt": in_parts(USER), "chosen": in_parts(said(YES)), "rejected": in_parts(said(NO))}, (USER,)),
    "ultrafeedback": (
        {"prompt": ASK, "messages": [USER, said(YES)], "chosen": [USER, said(YES)], "rejected": [USER, said(NO)]},
        (USER,),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_conversation_in_json_and_parquet(tmp_path, layout):
    row, prompt = LAYOUTS[layout]
    pandas.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    for path in (write_jsonl(tmp_path / "a.jsonl", [row]), tmp_path / "a.parquet"):
        assert [(one.prompt, one.chosen, one.rejected) for one in read(path)] == [(prompt, YES, (NO,))]
        assert [(one.prompt, one.chosen, one.rejected) for one in read(path, "sft")] == [(prompt, YES, ())]


def test_rows_under_different_system_messages_stay_apart(tmp_path):
    rows = [{"system": system, "prompt": ASK, **SIDES} for system in ("Be kind.", "Be curt.", None)]
    found = read(write_jsonl(tmp_path / "a.jsonl", rows), "dpo", "data.system=Help.")
    assert [one.prompt[0]["content"] for one in found] == ["Be kind.", "Be curt.", "Help."]


def test_pairs_that_teach_nothing_are_dropped_and_counted(tmp_path, tiny_llama, caplog):
    sides = [(YES, NO), (YES, YES), (YES, f"{YES}\n"), (YES, ""), (" ", NO), (YES, None), ("", "")]  # Llama trims
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": ASK, "chosen": one, "rejected": other} for one, other in sides]
    )
    [example] = load_examples(path, load_config("demo", ["objective.name=dpo"]), ChatTokenizer.load(str(tiny_llama)))
    assert len(example.answers) == 2
    assert "4 rows (row 4, row 5, row 6, row 7) with an empty answer" in caplog.text
    assert "2 pairs (row 1, row 1) of two equal answers" in caplog.text


@pytest.mark.parametrize(("change", "cause"), [
    ({"prompt": [{"role": "critic", "content": "q"}]}, "one of system, user"),
    ({"prompt": [{"role": "user", "content": None}]}, "needs `content`"),
    ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "x"}]}]}, "not of `type` text"),
    ({"prompt": ""}, "user's turn"),
    ({"images": ["x.png"]}, "`images`"),
    ({"chat_template_kwargs": {"enable_thinking": True}}, "`chat_template_kwargs`"),
    ({"prompt": [SYSTEM, USER], "system": "Be curt."}, "`system` differs"),
    ({"tools": '{"name": "a"}'}, "`tools`"),
    ({"history": ["Hi"]}, "`history`"),
    ({"chosen": [USER, said(YES)], "rejected": [*EARLIER]}, "the same prompt"),
])  # fmt: skip
def test_a_bad_pair_is_refused(tmp_path, change, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"prompt": ASK, **SIDES} | change]))


def test_a_conversation_without_a_rejected_answer_serves_sft_alone(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [USER, said(YES)]}])
    assert read(path, "sft")[0].chosen == YES
    with pytest.raises(UserError, match="no `rejected` column"):
        read(path)
