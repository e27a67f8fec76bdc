"""The options of `predict`, on the command line and in Python."""

from unittest import mock

import pytest

import pvminer_fast
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.cli import main
from pvminer_fast.errors import UserError
from pvminer_fast.inference import decoding
from pvminer_fast.inference.exchange import Exchange
from pvminer_fast.inference.votes import vote
from pvminer_fast.models import merging
from tests.annotations.support import read_jsonl, write_jsonl

TEXTS = ["I cannot pay for the new pills", "Hello doctor"]
COMMON = {"codebook": "pv-miner", "template": "Label: {{ text }}", "max_new_tokens": 10, "precision": "fp32"}


@pytest.fixture
def command(tiny_qwen, tmp_path):
    def command(*options):
        data = write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
        named = COMMON | {"model": tiny_qwen, "data": data, "output": tmp_path / "out"}
        with pytest.raises(SystemExit) as caught:
            main(["predict", *(f"--{name.replace('_', '-')}={value}" for name, value in named.items()), *options])
        return caught.value.code

    return command


@pytest.fixture
def rows(tiny_qwen):
    return lambda **options: pvminer_fast.predict(tiny_qwen, TEXTS, **COMMON | options)


def samples(rows):
    return [[sample["output"] for sample in row["samples"]] for row in rows]


def test_samples_follow_the_seed_and_temperature_alone(command, rows, tmp_path):
    assert command("--samples=3", "--seed=4", "--temperature=1.5", "--batch-size=auto", "--drafts") == 0
    options = {"samples": 3, "seed": 4, "temperature": 1.5}
    found = rows(**options, batch_size=1, drafts=False, kernels="torch")
    assert [row | {"format_version": 1} for row in found] == read_jsonl(tmp_path / "out")
    assert [len(set(own)) for own in samples(found)] == [3, 3]
    for change in ({"seed": 5}, {"temperature": 0.5}):
        other = rows(**options | change)
        assert samples(other) != samples(found)
        assert other[0]["key"] != found[0]["key"]
    greedy = rows()
    assert "samples" not in greedy[0]
    assert samples(rows(samples=2, temperature=1e-4)) == [[row["output"]] * 2 for row in greedy]


def test_a_row_holds_the_vote_of_its_samples(rows):
    found = rows(samples=4, constrained=True, max_new_tokens=120)
    assert any(row["triples"] for row in found)
    for row in found:
        voted = vote([Reply(**sample) for sample in row["samples"]], Codebook.load("pv-miner"))
        assert row["output"] == voted.output
        assert [triple["confidence"] for triple in row["triples"]] == list(voted.confidences.values())


def test_another_rule_votes_again_on_the_stored_samples(command, rows, tmp_path, monkeypatch):
    options, out = ("--samples=4", "--constrained", "--max-new-tokens=120"), tmp_path / "out"
    wanted = rows(samples=4, constrained=True, max_new_tokens=120, vote=0.25)
    assert command(*options) == 0
    agreed = out.read_bytes()
    monkeypatch.delattr(decoding, "Decoder")
    assert command(*options, "--vote=0.25") == 0
    assert read_jsonl(out) == [row | {"format_version": 1} for row in wanted] and out.read_bytes() != agreed
    assert command(*options, "--vote=agreement") == 0 and out.read_bytes() == agreed


def test_options_that_change_no_reply_reach_the_decoder(command):
    with (
        mock.patch.object(decoding, "Decoder", wraps=decoding.Decoder) as decoder,
        mock.patch.object(merging, "MergedModel", wraps=merging.MergedModel) as model,
        mock.patch.object(Exchange, "drafter") as drafter,
    ):
        assert command("--no-drafts", "--kernels=torch", "--batch-size=7") == 0
    assert (decoder.call_args.args[1], model.call_args.args[2], drafter.called) == (7, "torch", False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--seed=0"], "--seed needs --samples"),
        (["--temperature=0.8"], "--temperature needs --samples"),
        (["--samples=2", "--temperature=0"], "temperature"),
        (["--samples=2", "--temperature=inf"], "temperature"),
        (["--vote=0.5"], "--vote needs --samples"),
        (["--samples=8", "--vote=3"], "vote: should be"),
        (["--batch-size=many"], "batch_size"),
        (["--batch-size=0"], "batch_size"),
        (["--workers=0"], "--workers must be"),
    ],
)
def test_the_command_refuses_by_name(command, options, said):
    assert said in command(*options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"seed": 1}, "--seed needs --samples"),
        ({"samples": 0}, "samples"),
        ({"top_p": 0.9}, "top_p"),
        ({"overwrite": True}, "--overwrite needs an output"),
    ],
)
def test_python_refuses_by_name(rows, options, said):
    with pytest.raises(UserError, match=said):
        rows(**options)
