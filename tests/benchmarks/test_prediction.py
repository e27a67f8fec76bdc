"""The prediction cases' tasks, search and tables, and the model that llama.cpp is given."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from benchmarks.cases import models
from benchmarks.cases.prediction.method import Outcome, Side, measure
from benchmarks.cases.prediction.tasks import Task, make_task, with_copied_spans
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness.recorder import Recorder
from benchmarks.report.prediction import against_peers, our_prediction
from benchmarks.suite import llama_servers
from pvminer_fast.batching.roles import Role
from pvminer_fast.costs.work import Work
from pvminer_fast.planning.results import Result, read_results
from pvminer_fast.planning.workloads import make_examples


def test_only_spans_change_and_they_come_from_the_message():
    examples = make_examples(WORKLOADS["short"], 100_000, 20)
    for example, (ids, roles) in zip(examples, with_copied_spans(examples), strict=True):
        in_span = roles == Role.SPAN
        assert set(ids[in_span]) <= set(example.rest) and in_span.any()
        assert (ids == example.answers[0].ids)[~in_span].all()


def test_the_needed_work_counts_the_instruction_once_and_no_last_token():
    task = Task([5, 6, 7], [[8], [8, 9]], [[1, 0], [0]], [])
    assert task.work == Work(tokens=3 + 2 + 2, attended=(1 + 2 + 3) + (4 + 5) + (4 + 5), rows=3)


def test_a_peer_is_timed_at_its_best_settings_and_reads_the_instruction_each_time(tmp_path):
    instructions = []

    @contextmanager
    def opened(task, rows, kernel):
        def decode(task):
            instructions.append(tuple(task.instruction))
            return Outcome(5 + task.tokens / (rows * {"slow": 1, "fast": 2}[kernel]), task.answers)

        yield decode

    side = Side("peer", opened, lambda task: {"rows": [2, 4, 1], "kernel": ["slow", "absent", "fast"]})
    measure(Recorder(tmp_path / "r.jsonl", "", "", "", "fp32"), side, "tiny", [("tiny", 32)], (1, 1e9, 1e9))
    [row] = read_results(tmp_path)
    tried, whole = row.values["tried"], 5 + make_task(WORKLOADS["tiny"], 512, 32).tokens / 8
    assert row.values["best"] == {"rows": 4, "kernel": "fast"} and row.seconds == [whole] * 5
    assert tried[0]["seconds"] == pytest.approx(whole)
    assert (len(tried), tried[-1]["error"]) == (5, "KeyError")
    assert len(set(instructions[-5:])) == 5


def row(side, seconds, precision="bf16", **values):
    settings = {"precision": precision, "side": side, "model": "tiny", "workload": "tiny", "messages": 8}
    values = {"messages": 8, "greedy": [[1, 2, 3], [4, 5, 6]], "best": {"rows": 2}} | values
    return Result(
        kind="prediction", case="", run="1", device="CPU", settings=settings, seconds=[seconds], values=values
    )


@pytest.mark.parametrize(
    ("precision", "greedy", "expected"),
    [
        ("fp32", [[1, 2, 3], [4, 5, 6]], ("6.00x", "3.00x", "6 of 6")),
        ("fp32", [[1, 2, 3], [4, 9, 6]], ("void", "void", "4 of 5")),
        ("bf16", [[1, 2, 3], [4, 9, 6]], ("6.00x", "3.00x", "4 of 5")),
        ("bf16", [[9, 2, 3], [4, 9, 6]], ("void", "void", "1 of 3")),
    ],
)
def test_ratios_are_of_messages_a_second_and_need_equal_tokens(precision, greedy, expected):
    ours = [row("ours", 1, precision), row("ours without drafts", 2, precision)]
    [line] = against_peers([*ours, row("peer", 3, precision, messages=4, greedy=greedy)])
    assert (line["Speed"], line["Without drafts"], line["Equal tokens"]) == expected
    assert line["Basis"] == "measured, first 4 messages"


def test_our_figures():
    values = {"flops": 50, "matmul_rate": 100, "written": 90, "needed": 200, "counts": {"rows": 20, "fed": 220}}
    [line] = our_prediction([row("ours", 2, **values), row("host", 0.04)])
    columns = "Messages/s", "Utilisation", "Tokens a row a pass", "Fed in vain", "Host, ms a message"
    assert [line[column] for column in columns] == ["4.00", "25%", "4.50", "10.0%", "5.00"]


@pytest.mark.skipif(not llama_servers(), reason="needs llama-server on PATH or in LLAMA_SERVER")
@pytest.mark.parametrize("model", ["tiny", "smollm2-135m-slice"])
@torch.no_grad()
def test_llama_cpp_computes_the_same_model_and_reads_the_instruction_once(tmp_path, model):
    pytest.importorskip("gguf")
    from benchmarks.cases.prediction.gguf_file import write_gguf
    from benchmarks.cases.prediction.llama_server import serving

    weights = models.seeded_model(MODELS[model], torch.float32).cpu()
    for name, weight in weights.named_parameters():
        weight *= 4 if "self_attn" in name else 1  # so that positions matter
    write_gguf(weights, tmp_path / "model.gguf")
    task = make_task(WORKLOADS["tiny"], MODELS[model].vocabulary, 4)
    task = replace(task, answers=[[0] * 6] * 4)
    with serving(llama_servers()[0], tmp_path / "model.gguf", task, "plain f32", 2, False, 512) as decode:
        outcome = decode(task)
    for message, reply in zip(task.messages, outcome.replies, strict=True):
        logits = weights(torch.tensor([task.instruction + message + reply[:-1]])).logits
        assert logits[0, -6:].argmax(-1).tolist() == reply
    assert outcome.values["prompt_tokens_read"] == sum(map(len, task.messages))
