"""Trained ids against each template's own rendering, for every text template that TRL ships for our families."""

import json
import re
import shutil
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoConfig, AutoTokenizer

from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.batching.dataset import prepare_examples, training_tokenizer
from pvminer_fast.batching.roles import Role
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from pvminer_fast.training.export import export
from tests.annotations.support import MARKER, write_jsonl
from tests.support.pairs import COST, answer
from tests.support.tiny import TRL, save_tiny_model, tokenizer_with

MISTRAL = Path(find_spec("mistral_common").origin).with_name("data")
OURS = r"(llama3|mistral|qwen2|qwen3(?!_\d)|smollm2|tinyllama|deepseek_r1_distill|minicpm5)(?!.*(_vl|_training))"
OURS += r"|(gemma|gemma3|olmo3_instruct|olmo3_think|phi3_5|phi4|phi4_mini|smollm3|qwen3_5_think)$"
WITH_CHANNELS = ["gemma4", "gemma4_v2", "gemma4_v10", "gptoss", "qwen3_5_nothink"]  # or with no room to think
TEMPLATES = sorted(path.stem for path in TRL.glob("*.jinja") if re.match(OURS, path.stem))
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
GOLD = answer([COST])
TOOLS = [
    {"type": "function", "function": {"name": "refill", "description": "Order.", "parameters": {"properties": {}}}}
]


def user(text="I cannot pay"):
    return {"role": "user", "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(drug):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "refill", "arguments": {"drug": drug}}}
    return said("", tool_calls=[call])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model under one of TRL's templates, whose markers are special tokens."""

    def make(name):
        folder = tmp_path_factory.getbasetemp() / f"template-{name}"
        if not folder.exists():
            save_tiny_model(folder, "llama", tokenizer_with(name))
        return folder

    return make


@pytest.fixture
def trained(tmp_path):
    """The tokenizer and the tokenised examples that `train` would take from these rows."""

    def read(folder, rows, *overrides):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        config = load_config("demo", [f"model={folder}", f"data.train={path}", "objective.name=dpo", *overrides])
        file = read_examples(path, config)
        chat = training_tokenizer(config, file)
        return chat, prepare_examples(file, config, chat, "rows")

    return read


def texts(chat, example):
    return [chat.tokenizer.decode([*example.prompt, *ids]) for ids, _ in example.answers]


def rendering(folder, turns, **options):
    """By the template as it was shipped, up to the last turn's end token."""
    tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False)
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 7, 26)
        text = tokenizer.apply_chat_template(turns, tokenize=False, **options)
    return re.sub(r"(<\|start_header_id\|>assistant<\|end_header_id\|>)?\n*\Z", "", text)


def test_the_templates_are_there():
    assert {"llama3_1", "qwen3_thinking_2507", "deepseek_r1_distill", "tinyllama", "mistral_nemo"} < set(TEMPLATES)


@pytest.mark.parametrize("name", TEMPLATES + WITH_CHANNELS)
def test_prompt_and_answer_are_the_templates_own_conversation(model, trained, name):
    prompt, answers = [user("Hi"), said("Hello"), user()], [GOLD, " No. \n"]
    chat, [example] = trained(model(name), [{"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}])
    options = {"enable_thinking": False} if name == "smollm3" else {}
    wanted = [rendering(model(name), [*prompt, said(one)], **options) for one in answers]
    if name in ("deepseek_r1_distill", "olmo3_think"):  # they never write the block that their prompt opens
        wanted = [re.sub(r"(?s)(.*(Assistant.>|assistant\n))", rf"\1{EMPTY_BLOCK}", one) for one in wanted]
    if name == "gemma4_v10":  # its prompt has an empty block that its finished turns lack
        wanted = [re.sub(r"(?s)(.*model\n)", r"\1<|channel>thought\n<channel|>", one) for one in wanted]
    if name in ("phi3_5", "phi4_mini"):  # after the turn's end, they also end the text
        wanted = [one.removesuffix("</s>").removesuffix("\n") for one in wanted]
    assert texts(chat, example) == wanted
    ids, roles = example.answers[0]
    assert chat.tokenizer.decode(ids[roles == Role.SPAN]) == COST[2]
    assert not re.search("think>|channel", chat.tokenizer.decode(ids))


@pytest.mark.parametrize("name", TEMPLATES + WITH_CHANNELS)
def test_training_prediction_and_the_export_have_one_prompt_with_no_open_block(model, trained, tmp_path, name):
    row = {"text": "I cannot pay", "annotations": json.loads(GOLD)["results"]}
    system = [] if name in ("mistral_v3", "gemma") else [{"role": "system", "content": "Be brief."}]  # they refuse one
    chat, [example] = trained(
        model(name), [row], "data.template='{{ text }}'", *["data.system=Be brief."] * len(system)
    )
    turns = [*system, user()]
    export(str(model(name)), tmp_path / "export")
    served = AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template(turns, add_generation_prompt=True)
    for folder in (model(name), tmp_path / "export"):
        [predicted] = ChatTokenizer.load(str(folder)).prompt_ids([turns])
        assert example.prompt.tolist() == [*predicted.instruction, *predicted.rest] == served["input_ids"]
    prompt = chat.tokenizer.decode(example.prompt)
    assert all(turn["content"] in prompt for turn in turns)
    assert "think>" not in prompt.rstrip("\n").removesuffix(EMPTY_BLOCK.rstrip("\n"))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("row", [
    {"prompt": [user()], "chosen": [calls("a")], "rejected": [said("No.")], "tools": TOOLS},
    {
        "prompt": [user(), calls("a"), {"role": "tool", "content": "Sent.", "tool_call_id": "abcdefghi"}],
        "chosen": [said("Done.")], "rejected": [calls("b")], "tools": json.dumps(TOOLS),
    },
    {"prompt": [user()], "chosen": [said("Yes.", reasoning_content="Costs.")], "rejected": [said("No.")]},
], ids=["call", "result", "reasoning"])  # fmt: skip
def test_a_field_is_trained_as_the_template_shows_it_or_refused_by_name(model, trained, name, row):
    source, field = (TRL / f"{name}.jinja").read_text(), "tools" if "tools" in row else "reasoning_content"
    if field == "tools" and name in ("phi4_mini", "smollm3"):  # they speak of tools, but show no calls
        source, field = "", "tool(s|_calls)"
    if not re.search(r"\btools\b" if "tools" in row else r"\breasoning_content\b", source):
        with pytest.raises(UserError, match=f"rows, row 1: .*(does not show `{field}`|refused a conversation)"):
            trained(model(name), [row])
        return
    chat, [example] = trained(model(name), [row])
    tools = TOOLS if "tools" in row else None
    wanted = [rendering(model(name), row["prompt"] + row[side], tools=tools) for side in ("chosen", "rejected")]
    assert texts(chat, example) == wanted


@pytest.mark.parametrize("name", ["qwen3", "qwen3_v2", "qwen3_thinking_2507", "deepseek_r1_distill", "minicpm5"])
def test_an_answer_with_reasoning_has_one_block_and_the_saved_template_leaves_room_for_it(model, trained, name):
    draft = 'Not {"Code": "A", "Sub-code": "b", "Span": "pay"}.'
    row = {"prompt": "I cannot pay", "chosen": f"<think>\n{draft}\n</think>\n\n{GOLD}", "rejected": "No."}
    chat, [example] = trained(model(name), [row])
    chosen, rejected = texts(chat, example)
    assert f"<think>\n{draft}\n</think>\n\n{GOLD}" in chosen and f"{EMPTY_BLOCK}No." in rejected
    assert [text.count("think>") for text in (chosen, rejected)] == [2, 2]
    assert example.codes == {COST[0]}
    saved = chat.tokenizer.apply_chat_template([user()], add_generation_prompt=True)["input_ids"]
    assert example.prompt.tolist() == saved and "</think>" not in chat.tokenizer.decode(saved)


def test_gpt_oss_reasons_in_its_own_channel(model, trained):
    row = {"prompt": [user()], "chosen": [said("Yes.", thinking="Costs.")], "rejected": [said("No.")]}
    chat, [example] = trained(model("gptoss"), [row])
    assert texts(chat, example) == [rendering(model("gptoss"), [user(), *row[side]]) for side in ("chosen", "rejected")]


@pytest.mark.parametrize(("name", "change", "cause"), [
    ("qwen2_5", {"prompt": [user() | {"name": "Ann"}]}, "`name` of this user turn"),
    ("qwen2_5", {"chosen": [said("Yes.", weight=2)]}, "`weight` of this assistant turn"),
    ("llama3_1", {"chosen": [calls("a") | {"content": "I will."}]}, "`content` of this assistant turn"),
    ("tinyllama", {"prompt": [user(), {"role": "tool", "content": "Sent."}]}, "`content` of this tool turn"),
    ("deepseek_r1_distill_v2", {"chosen": "<think>Costs.</think>Yes."}, "leaves out the reasoning"),
    ("gemma4_v10", {"chosen": [said("Yes.", reasoning_content="Costs.")]}, "closes its think block"),
    ("gemma4", {"chosen": [calls("a")], "tools": TOOLS}, "does not end this kind of answer"),
    ("qwen3", {"chosen": answer([("A", "b", "c </think> d")])}, "cuts the answer"),
    ("qwen2_5", {"prompt": f"<|im_start|>user\n{MARKER}"}, re.escape("`<|im_start|>`")),
    ("qwen2_5", {"chosen": f"{MARKER}<|im_end|>"}, re.escape("`<|im_end|>`")),
    ("mistral", {"prompt": f"[INST] {MARKER}"}, r"`\[INST\]`"),
    ("tinyllama", {"prompt": f"<|user|>\n{MARKER}"}, re.escape("`<|user|>`")),
])  # fmt: skip
def test_what_the_template_would_drop_or_wrap_twice_is_refused(model, trained, name, change, cause):
    with pytest.raises(UserError, match=f"rows, row 1: .*{cause}") as error:
        trained(model(name), [{"prompt": "Help?", "chosen": "Yes.", "rejected": "No."} | change])
    assert MARKER not in str(error.value)


def mistral_folder(folder, file, name, template, **settings):
    """With one of the real tokenizers that mistral-common ships."""
    AutoConfig.for_model("mistral", num_hidden_layers=1).save_pretrained(folder)
    shutil.copy(MISTRAL / file, folder / name)
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": (TRL / f"{template}.jinja").read_text()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("template", ["tinyllama", "mistral", "mistral_v2"])
def test_sentencepiece_ids_are_those_of_the_whole_conversation(tmp_path, trained, template):
    folder = mistral_folder(
        tmp_path, "tokenizer.model.v1", "tokenizer.model", template, tokenizer_class="LlamaTokenizer"
    )
    answers = [GOLD, "It opens at eight."]
    chat, [example] = trained(folder, [{"prompt": "When?", "chosen": answers[0], "rejected": answers[1]}])
    for text, (ids, _) in zip(answers, example.answers, strict=True):
        whole = chat.tokenizer.apply_chat_template([user("When?"), said(text)])["input_ids"]
        assert [*example.prompt, *ids] == whole[: len(whole) - whole[::-1].index(chat.end_of_turn)]
    ids, roles = example.answers[0]
    assert chat.tokenizer.convert_ids_to_tokens(ids[:1]) == ['{"' if template == "tinyllama" else '\u2581{"']
    assert chat.tokenizer.decode(ids[roles == Role.CODE]) == COST[0]


def test_mistral_with_tekken_keeps_its_chat_template(tmp_path, trained):
    folder = mistral_folder(tmp_path, "tekken_240718.json", "tekken.json", "mistral_nemo")
    chat, [example] = trained(folder, [{"prompt": "When?", "chosen": "Now.", "rejected": "No."}])
    assert texts(chat, example)[0] == "<s>[INST]When?[/INST]Now.</s>"
