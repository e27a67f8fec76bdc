"""A job over more messages than it holds at once."""

import json
import multiprocessing
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.errors import UserError
from pvminer_fast.inference import intake, predict
from pvminer_fast.inference.predict import predict_file, predict_messages
from tests.annotations.support import MARKER, answer, read_jsonl, write_csv, write_jsonl
from tests.inference.test_predict import PROMPTER, LastWord

ROWS = [{"id": f"m{at}", "text": f"{MARKER} {at % 70}" if at % 9 else " ", "TO_PAT_YN": "N"} for at in range(100)]


@dataclass
class InPairs:
    """Takes two messages at a time, and answers the second first."""

    before_each: object = lambda asked: None
    asked: list = field(default_factory=list)

    def identity(self):
        return "pairs"

    def replies(self, messages, prompter):
        numbered = enumerate(messages)
        for first in numbered:
            for index, message in filter(None, (next(numbered, None), first)):
                self.before_each(len(self.asked))
                self.asked.append(message.text)
                yield index, Reply(answer(("A", "b", message.text.split()[-1])), False)


def read_in_fives(patch):
    patch.setattr(predict, "CHECKED_FIRST", 10)
    patch.setattr(intake, "_CHUNK", 5)


@pytest.fixture
def whole(monkeypatch):
    """The rows of a job that is held in memory."""
    read_in_fives(monkeypatch)
    return [
        row | {"format_version": 1} for row in predict_messages(InPairs(), read_messages(ROWS, None), PROMPTER).rows()
    ]


def test_rows_are_drawn_as_needed_and_each_reply_is_on_disk_before_the_next(whole, tmp_path):
    drawn, seen, output = [], [], tmp_path / "out.jsonl"
    model = InPairs(lambda asked: seen.append((len(drawn), len(read_jsonl(output)) - asked)))
    predict_file(model, (drawn.append(row) or row for row in ROWS), PROMPTER, output)
    assert (seen[0][0], seen[20][0]) == (10, 25)
    assert {missing for _, missing in seen} == {0}
    assert sorted(model.asked) == sorted({row["text"] for row in ROWS} - {" "})
    assert read_jsonl(output) == whole


@pytest.mark.parametrize("change", [{"TO_PAT_YN": MARKER}, {"id": "m1"}])
def test_a_bad_row_late_in_the_input_keeps_the_replies_so_far(whole, tmp_path, change):
    data, output = write_jsonl(tmp_path / "a.jsonl", [*ROWS[:50], ROWS[50] | change, *ROWS[51:]]), tmp_path / "out"
    with pytest.raises(UserError, match=r"row 51.*replies so far are kept") as caught:
        predict_file(first := InPairs(), data, PROMPTER, output)
    assert MARKER not in str(caught.value)
    assert sorted(row["id"] for row in read_jsonl(output)) == sorted(f"m{at}" for at in range(50) if at % 9)
    predict_file(second := InPairs(), write_jsonl(data, ROWS), PROMPTER, output)
    assert not set(first.asked) & set(second.asked)
    assert read_jsonl(output) == whole


def test_a_bad_row_early_in_the_input_is_refused_before_any_message_is_asked(whole, tmp_path):
    with pytest.raises(UserError, match="row 9"):
        predict_file(model := InPairs(), [*ROWS[:8], {"text": "a", "TO_PAT_YN": "?"}], PROMPTER, tmp_path / "out")
    assert (model.asked, list(tmp_path.iterdir())) == ([], [])


def killed_job(output):
    read_in_fives(pytest.MonkeyPatch())
    predict_file(InPairs(lambda asked: asked == 31 and os.kill(os.getpid(), signal.SIGKILL)), ROWS, PROMPTER, output)


def test_a_killed_job_leaves_no_database_and_continues_to_the_same_file(whole, tmp_path):
    job = multiprocessing.get_context("spawn").Process(target=killed_job, args=[output := tmp_path / "out"])
    job.start()
    job.join()
    assert (job.exitcode, len(read_jsonl(output))) == (-signal.SIGKILL, 31)
    assert {path.name for path in tmp_path.iterdir()} == {"out", ".out.lock"}
    predict_file(model := InPairs(), ROWS, PROMPTER, output)
    assert len(model.asked) == len({row["text"] for row in ROWS} - {" "}) - 31
    assert (read_jsonl(output), list(tmp_path.iterdir())) == (whole, [output])


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux")
def test_the_database_is_private_has_no_name_and_is_closed_at_the_end(tmp_path):
    def databases():
        found = []
        for link in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                if str(link.readlink()).startswith(f"{tmp_path}/.scratch"):
                    found.append((link.stat().st_mode & 0o777, link.stat().st_nlink))
        return found

    seen = []
    predict_file(InPairs(lambda _: seen.extend(databases())), ["one"], PROMPTER, tmp_path / "out")
    assert (seen, databases()) == ([(0o600, 0)], [])


def test_a_sheets_rows_are_one_message_however_far_apart(whole, tmp_path):
    lines = [["text", "Code", "Span"], *([f"word {at % 20}", "A", "word"] for at in range(60))]
    rows = predict_file(InPairs(), write_csv(tmp_path / "a.csv", lines), PROMPTER, tmp_path / "out").rows()
    assert [row["triples"][0]["Span"] for row in rows] == list(map(str, range(20)))


def test_half_a_file_of_an_earlier_release_continues(tmp_path):
    stored = (Path(__file__).parents[1] / "annotations/stored/predictions-1.jsonl").read_bytes().splitlines(True)
    (output := tmp_path / "out").write_bytes(stored[2] + stored[0][:40])
    rows = predict_file(model := LastWord(), ["\U0001f60a one", "two", "three", "two"], PROMPTER, output).rows()
    assert model.asked == ["two", "\U0001f60a one"]
    assert [(row["key"], row["output"]) for row in rows] == [
        (row["key"], row["output"]) for row in map(json.loads, stored)
    ]
