import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.config import PredictConfig
from pvminer_fast.errors import UserError
from pvminer_fast.inference import workers
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import predict_file
from pvminer_fast.inference.workers import Workers
from tests.annotations.support import MARKER, read_jsonl
from tests.support.launch import ROOT
from tests.support.marks import slow
from tests.support.stand_in_replier import StandIn

PROMPTER = Prompter(Codebook.load("pv-miner"), "Label: {{ text }}")
ROWS = [{"id": at, "text": f"{MARKER} {at}"} for at in range(300)]


class Shared:
    def __init__(self, fault=None):
        self.workers = Workers(partial(StandIn, fault), [{}, {}])
        self.replies = partial(self.workers.replies, None)

    def identity(self):
        return "stand-in"


def outputs(rows):
    return [row["output"].rsplit(" ", 1) for row in rows]


@pytest.mark.parametrize("sampling", [slow({}), {"samples": 3, "seed": 5}], ids=["greedy", "sampled"])
def test_two_workers_continue_a_job_to_the_replies_of_one_process(sft_adapter, tmp_path, monkeypatch, sampling):
    monkeypatch.setattr(workers, "_SHARE", 2)
    settings = PredictConfig(max_new_tokens=8, precision="fp32", **sampling)
    one, two = (LocalModel(str(sft_adapter), settings, workers=count) for count in (1, 2))
    data = [message.text[:60] for message in read_messages("sample", None)[:12]]
    expected = list(predict_file(one, data, PROMPTER, output := tmp_path / "out").rows())
    assert len({row["output"] for row in expected}) > 3
    output.write_bytes(b"".join(output.read_bytes().splitlines(True)[1:8:3]))
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as started:
        assert list(predict_file(two, data, PROMPTER, output).rows()) == expected
    two.close()
    assert sum("pvminer_fast.inference.worker" in call.args[0] for call in started.call_args_list) == 2


def test_workers_share_each_job_pass_on_their_log_and_end_when_closed(tmp_path):
    model = Shared("warn")
    with mock.patch.object(workers.logging.getLogger("pvminer_fast.inference"), "handle") as handle:
        first, second = (outputs(predict_file(model, ROWS, PROMPTER, tmp_path / name).rows()) for name in "ab")
    assert [call.args[0].getMessage() for call in handle.call_args_list] == ["70 is odd."] * 2
    assert [text for text, _ in first] == [text for text, _ in second] == [f"Label: {row['text']}" for row in ROWS]
    processes = {int(process) for _, process in first + second}
    assert len(processes) == 2
    model.workers.close()
    for process in processes:
        with pytest.raises(ChildProcessError):
            os.waitpid(process, os.WNOHANG)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("kill", "A worker was killed.*same command continues"),
        ("raise", "(?s)a worker failed.*ValueError"),
        ("refuse", "70 is too"),
    ],
)
def test_a_failed_worker_is_reported_without_the_text_and_the_job_continues(tmp_path, capfd, fault, said):
    with pytest.raises(UserError, match=said) as caught:
        predict_file(model := Shared(fault), ROWS, PROMPTER, output := tmp_path / "out")
    assert MARKER not in str(caught.value) + "".join(capfd.readouterr())
    assert not model.workers.alive
    kept = outputs(read_jsonl(output))
    assert 32 <= len(kept) < len(ROWS)
    found = outputs(predict_file(Shared(), ROWS, PROMPTER, output).rows())
    assert [text for text, _ in found] == [f"Label: {row['text']}" for row in ROWS]
    assert all(one in found for one in kept)


def test_workers_end_with_a_killed_parent():
    script = """
from pvminer_fast.inference.workers import Workers
from tests.support.stand_in_replier import StandIn
held = Workers(StandIn, [{}, {}])
print(list(held.replies(None, [], None)), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=-1, stdout=-1) as parent:
        assert parent.stdout.readline() == b"[]\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # the workers hold this pipe open for as long as they live
