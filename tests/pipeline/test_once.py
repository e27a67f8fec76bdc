"""How often a run does each piece of work."""

import json
import subprocess
import sys
from collections import Counter
from contextvars import Context
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import pvminer_fast
from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.batching.remembered import tokenize_once
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.cli import app
from pvminer_fast.config import load_config
from pvminer_fast.files import digests
from pvminer_fast.files.memo import remembering
from pvminer_fast.models.chat import QUESTION
from pvminer_fast.pipeline import processes
from tests.annotations.support import read_jsonl


@pytest.fixture
def calls(monkeypatch):
    """`calls(name)` is a list that fills with the arguments of each call of that function."""
    monkeypatch.setattr(subprocess, "Popen", _refusing_python(subprocess.Popen))
    digests.KNOWN.clear()

    def spy(name, seen=None):
        path, _, function = f"pvminer_fast.{name}".rpartition(".")
        owner, seen = resolve_name(path), [] if seen is None else seen
        original = getattr(owner, function)

        def noting(*arguments, **keywords):
            seen.append(arguments)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, function, noting)
        return seen

    return spy


def _refusing_python(popen):
    class Refusing(popen):
        def __init__(self, command, *arguments, **keywords):
            assert command[0] != sys.executable
            super().__init__(command, *arguments, **keywords)

    return Refusing


def test_a_run_hashes_tokenises_loads_and_scores_nothing_twice(small, calls):
    hashed, tokenised = calls("files.digests._read_digest"), calls("batching.tokens.ChatTokenizer.tokenize")
    tokenizers, end_tokens = calls("batching.dataset.ChatTokenizer"), calls("training.job.check_end_token")
    scored, resampled = calls("pipeline.comparison.score"), calls("pipeline.comparison.resampled_f1")
    opened = calls("annotations.tables._file_records")
    events = calls("inference.local.LocalModel.__init__")
    for name in ("inference.local.LocalModel.close", "training.train"):
        calls(name, events)
    pvminer_fast.run(small)

    assert max(Counter(path.resolve() for (path,) in hashed).values()) == 1
    assert Path(small["model"], "model.safetensors") in [path for (path,) in hashed]
    examples = [example for _, chunk in tokenised for example in chunk]
    prompts = [json.dumps(example.prompt) for example in examples if example.prompt != (QUESTION,)]
    answers = [answer for example in examples for answer in (example.chosen, *example.rejected)]
    assert len(prompts) == len(set(prompts)) == 10 and len(answers) == len(set(answers))
    assert {row["rejected"] for row in read_jsonl(Path(small["output_dir"], "pairs.jsonl"))} < set(answers)
    assert [bool(source.adapter) for source, _ in tokenizers] == [False, True]
    assert (len(end_tokens), len(scored), len(resampled)) == (1, 12, 6)  # 4 + 5 votes on validation, 2 + 1 on test
    assert [path for path, _ in opened].count(Path(small["data"]["train"])) == 1
    # Training takes a config alone; a model is opened with a name, and closed with none.
    kinds = ["open" if len(one) > 1 else "close" if hasattr(one[0], "switch") else "train" for one in events]
    assert kinds == ["train", "open", "close"] * 2

    hashed.clear()
    digests.KNOWN.clear()
    pvminer_fast.run(small, "predict.max_new_tokens=4")  # as a new process, which has the ledger's digests
    assert hashed and "model.safetensors" not in [path.name for (path,) in hashed]


def test_a_comparison_loads_the_base_twice_a_seed_however_many_arms_it_has(small, calls):
    models, end_tokens = calls("inference.local.LocalModel.__init__"), calls("training.job.check_end_token")
    hashed = calls("files.digests._read_digest")
    pvminer_fast.compare(small, "compare={arms: [dpo, ipo, pvminer], seeds: [0, 1]}")
    assert (len(models), len(end_tokens)) == (4, 1)
    assert max(Counter(path.resolve() for (path,) in hashed).values()) == 1


def test_a_launchers_ranks_are_told_the_digests_and_do_not_check_our_own_adapters_end_token(small, calls, monkeypatch):
    hashed, end_tokens = calls("files.digests._read_digest"), calls("training.job.check_end_token")

    def rank(command):
        digests.KNOWN.clear()
        Context().run(app, ["train", *command[2:]], standalone_mode=False)  # which remembers nothing of the run

    monkeypatch.setattr(processes, "_wait", rank)
    pvminer_fast.run(small, "launcher=python")
    assert ([path.name for (path,) in hashed].count("model.safetensors"), len(end_tokens)) == (1, 1)


def test_remembered_tokens_are_those_of_each_tokenizer(small, tiny_qwen, tiny_llama):
    config = load_config(small)
    examples = list(read_examples(config.data.train, config))
    swapped = [replace(one, id="other", chosen=one.rejected[0], rejected=(one.chosen, "{}")) for one in examples]
    with remembering():
        for model in (tiny_qwen, tiny_llama, tiny_qwen):
            tokenizer = ChatTokenizer.load(str(model))
            for asked in (examples[:4], swapped, examples):
                for ours, plain in zip(tokenize_once(tokenizer, asked), tokenizer.tokenize(asked), strict=True):
                    assert (ours.id, ours.codes) == (plain.id, plain.codes)
                    np.testing.assert_equal([ours.prompt, ours.answers], [plain.prompt, plain.answers])


def test_a_file_that_changes_within_a_run_gets_another_digest(tmp_path):
    with remembering():
        (path := tmp_path / "file").write_text("one")
        first = digests.file_digest(path)
        path.write_text("another")
        assert digests.file_digest(path) != first
