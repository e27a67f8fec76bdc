"""Patient text stays out of logs and strangers' reach, nothing is sent, and no file that we load runs code."""

import grp
import json
import os
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from pvminer_fast.annotations.tables import resolve
from pvminer_fast.cli import app, main
from pvminer_fast.files import storage
from pvminer_fast.files.redaction import describe
from tests.annotations.support import MARKER, read_jsonl, write_jsonl
from tests.support import faults, forked, launch

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="forks after importing DeepSpeed")
ROWS = [row | {"text": f"{MARKER} {row['text']}"} for row in read_jsonl(resolve("sample"))[:6]]
SCORING = "--gold {data} --predictions out/replies.jsonl"
COMMANDS = {  # in an order in which each finds its inputs
    "init": "{data} --output out/first",
    "check": "--config config.yaml data.train={data}",
    "plan": "--config config.yaml data.train={data} --output out/plan",
    "train": "--config config.yaml data.train={data} output_dir=out/nested/train",
    "predict": "--model out/nested/train/adapter --data {data} --codebook pv-miner --output out/replies.jsonl "
    "--max-new-tokens 2 --template prompt.jinja",
    "evaluate": SCORING,
    "confusions": f"{SCORING} --output out/confusions.json",
    "pairs": "--data {data} --output out/pairs/pairs.jsonl",
    "export": "--model out/nested/train/adapter --output out/merged",
    "run": "--config config.yaml data.train={data} output_dir=out/run",
    "compare": "--config config.yaml data.train={data} output_dir=out/compare",
}
READERS = [name for name, options in COMMANDS.items() if "{data}" in options]


def line(command, data="data.jsonl"):
    return [command, *COMMANDS[command].format(data=data).split()]


@pytest.fixture
def folder(tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("prompt.jinja").write_text("Label: {{ text }}")
    write_jsonl(Path("data.jsonl"), ROWS)
    settings = {
        "model": str(tiny_qwen),
        "output_dir": "out/unused",
        "data": {"train": "data.jsonl", "validation": "data.jsonl", "test": "data.jsonl", "template": "prompt.jinja"},
        "training": {"max_steps": 2, "examples_per_step": 2, "save_every": 1, "saved_adapters": 2},
        "predict": {"max_new_tokens": 2},
        "compare": {"arms": {"plain": {"objective": {"name": "dpo"}}}},
    }
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path


def failure(arguments, capsys):
    """All that a command prints on its way to failing."""
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code
    return "".join([*capsys.readouterr(), str(caught.value.code)])


def test_every_command_is_covered_here():
    commands = {
        each.name or each.callback.__name__
        for group in app.registered_groups
        for each in group.typer_instance.registered_commands
    }
    assert commands == {*COMMANDS, "doctor", "launch"}  # one reads no file, and the other starts `run` or `train`


@on_a_cpu
@pytest.mark.parametrize("shared", [False, True])
def test_commands_keep_text_in_restricted_files_and_open_no_connection(folder, shared):
    group = grp.getgrgid(os.getegid() if os.geteuid() else 1)
    variables, log = {storage.GROUP_VARIABLE: group.gr_name * shared}, ""
    for command in [name for name in COMMANDS if name != ("compare" if shared else "run")]:
        process = forked.Command(*line(command), prepare=partial(faults.watch, folder / "out"), **variables)
        statuses, output = launch.finish([process])
        assert statuses == [0], output
        log += output
    assert "BREACH" not in log and MARKER not in log, log

    written = list(Path("out").rglob("*"))
    assert MARKER not in str(written) and Path("out/nested/train/adapters/step-00000001") in written
    elsewhere = map(Path, re.findall("ELSEWHERE: (.*)", log))  # such as a library's cache
    assert not [path for path in elsewhere if path.is_file() and MARKER.encode() in path.read_bytes()]
    holders = {path.name for path in written if path.is_file() and MARKER.encode() in path.read_bytes()}
    assert holders == {"train.jsonl", "validation.jsonl", "test.jsonl", "pairs.jsonl"}
    allowed = 0o750 if shared else 0o700
    assert not [
        path for path in written if path.stat().st_mode & 0o777 != allowed & (0o777 if path.is_dir() else 0o666)
    ]
    assert not shared or {path.stat().st_gid for path in written} == {group.gr_gid}


def test_a_group_that_is_not_the_users_is_refused_at_once(folder, monkeypatch, capsys):
    monkeypatch.setenv(storage.GROUP_VARIABLE, "no-such-group")
    assert "no group named `no-such-group`" in failure(line("train"), capsys)
    assert not any(Path("out").iterdir())


def test_a_projects_folder_keeps_its_permissions_and_hands_on_its_group(tmp_path):
    tmp_path.chmod(0o2775)
    storage.make_folder(tmp_path / "runs" / "first")
    assert [path.stat().st_mode & 0o7777 for path in (tmp_path, tmp_path / "runs" / "first")] == [0o2775, 0o2700]


def _with(**changes):
    return json.dumps(ROWS[0] | changes).encode()


BAD_FILES = {
    "cut.jsonl": _with()[:-20],
    "strings.json": json.dumps([ROWS[0]["text"]]).encode(),
    "text-in-a-list.jsonl": _with(text=[MARKER]),
    "text-as-annotations.jsonl": _with(annotations=MARKER),
    "text-as-a-triple.jsonl": _with(annotations=[MARKER]),
    "text-as-code.jsonl": _with(annotations=[{"Code": ROWS[0]["text"], "Sub-code": "None", "Span": "a"}]),
    "text-as-direction.jsonl": _with(TO_PAT_YN=ROWS[0]["text"]),
    "text-as-key.json": json.dumps({ROWS[0]["text"]: []}).encode(),
    "twice.jsonl": _with() + b"\n" + _with(text=MARKER),
    "no-header.csv": f"{MARKER} has a cough,SDOH,None,cough\n".encode() * 2,
    "ragged.csv": f'text,Code,Sub-code,Span\nHi, {MARKER} here,SDOH,None,"{MARKER}'.encode(),
    "renamed.xlsx": _with(),
    "renamed.parquet": _with(),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_and_not_quoted(folder, capsys, name):
    Path(name).write_bytes(BAD_FILES[name])
    printed = failure(line("pairs", name), capsys)
    assert name in printed and "Traceback" not in printed
    assert MARKER.lower() not in printed.lower()


@pytest.mark.parametrize(
    "contents", [f"{MARKER} wrote: I have a cough\n", f"!{MARKER} a\n", f"*{MARKER}\n", _with().decode()]
)
@pytest.mark.parametrize(
    "option",
    ["check --config", "pairs --data sample --output p --codebook", "pairs --data sample --output p --confusions"],
)
def test_messages_given_in_place_of_settings_are_not_quoted(folder, capsys, option, contents):
    Path("messages.csv").write_text(contents)
    assert MARKER not in failure([*option.split(), "messages.csv"], capsys)


@on_a_cpu
@pytest.mark.parametrize("command", READERS)
def test_unexpected_errors_and_warnings_show_their_place_and_not_their_text(folder, tiny_qwen, command):
    if command == "predict":  # which opens its model before its data
        shutil.copytree(tiny_qwen, "out/nested/train/adapter")
    statuses, output = forked.run(*line(command), prepare=partial(faults.leak_in_every_way, MARKER))
    assert statuses == [1] and MARKER not in output, output
    assert output.count("withheld") == 5 and ", in leak" in output and "OSError: Input/output error" in output, output


@on_a_cpu
def test_they_show_their_text_on_request(folder, monkeypatch):
    monkeypatch.setenv("PVMINER_DEBUG", "1")
    _, output = forked.run(*line("check"), prepare=partial(faults.leak_in_every_way, MARKER))
    assert "withheld" not in output and f"KeyError: '{MARKER}'" in output


def test_an_error_of_code_that_sees_only_numbers_keeps_its_message():
    with pytest.raises(RuntimeError) as caught:
        torch.nn.Linear(2, 2)(torch.ones(1, 3))
    assert "cannot be multiplied" in describe(caught.value)


class Payload:
    """Unpickling it makes the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


JINJA_PAYLOAD = "{{ cycler.__init__.__globals__.os.mkdir('ran') }}"
YAML_PAYLOAD = "!!python/object/apply:os.mkdir [ran]"


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_configs_codebooks_and_templates_run_no_code(folder, capsys):
    Path("payload.yaml").write_text(f"model: {YAML_PAYLOAD}")
    failure(["check", "--config", "payload.yaml"], capsys)
    for override in (f"seed={YAML_PAYLOAD}", "data.codebook=payload.yaml"):
        failure([*line("check"), override], capsys)
    for payload in (JINJA_PAYLOAD, "{% include 'data.jsonl' %}"):
        Path("prompt.jinja").write_text(payload + "{{ text }}")
        assert "prompt.jinja" in failure(line("check"), capsys)
    assert not Path("ran").exists()


@pytest.mark.usefixtures("one_rank")
def test_models_checkpoints_and_caches_run_no_code(folder, tiny_qwen, sft_adapter, capsys):
    model, out = Path(shutil.copytree(tiny_qwen, "model")), Path("out/nested/train")
    (model / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (model / name).write_text("import os; os.mkdir('ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    kernel = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "someone/kernel")
    _edit(model / "config.json", auto_map=classes, **kernel)
    _edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    train = [*line("train"), "model=model"]
    app(train, standalone_mode=False)

    shutil.rmtree(out / "adapter")
    for path in [*out.glob("checkpoints/*/*.safetensors"), *out.glob("reference/*/*")]:
        path.write_bytes(pickle.dumps(Payload()))
    app(train, standalone_mode=False)  # they count as damaged

    (model / "model.safetensors").unlink()
    torch.save(Payload(), model / "pytorch_model.bin")
    assert "no model*.safetensors" in failure(train, capsys)
    adapter = Path(shutil.copytree(sft_adapter, "adapter"))
    (adapter / "adapter_model.safetensors").unlink()
    torch.save(Payload(), adapter / "adapter_model.bin")
    assert "adapter_model.safetensors is missing" in failure([*train, "model=adapter"], capsys)
    shutil.copy(tiny_qwen / "model.safetensors", model)
    (model / "chat_template.jinja").write_text(JINJA_PAYLOAD)
    assert "chat template" in failure(train, capsys)
    assert not Path("ran").exists()
