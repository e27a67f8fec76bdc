import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message, read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.errors import UserError
from pvminer_fast.inference.predict import predict, predict_messages
from tests.annotations.support import answer, read_jsonl, write_jsonl

PROMPTER = Prompter(Codebook.load("pv-miner"), "{{ text }}")


@dataclass
class LastWord:
    """Labels each message's last word, starting from the last message."""

    name: str = "model"
    stop_after: int | None = None
    asked: list = field(default_factory=list)

    def identity(self):
        return self.name

    def replies(self, messages, prompter):
        for index, message in reversed(list(enumerate(messages))):
            if len(self.asked) == self.stop_after:
                raise KeyboardInterrupt
            self.asked.append(message.text)
            last = ("A", "b", message.text.split()[-1])
            yield index, Reply(answer(last, ("A", "b", "absent")), False, {last: 0.25})


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in ("\U0001f60a one", "two", "three", "two")])


def test_rows_are_in_order_private_and_have_offsets(data, tmp_path):
    predict(LastWord(), data, PROMPTER, output := tmp_path / "new" / "out.jsonl")
    rows = read_jsonl(output)
    assert [row["id"] for row in rows] == [f"message {number}" for number in (1, 2, 3, 4)]
    assert [(one["Span"], one["start"], one["end"], one["confidence"]) for one in rows[0]["triples"]] == [
        ("one", 2, 5, 0.25),
        ("absent", None, None, None),
    ]
    assert output.stat().st_mode & 0o777 == 0o600


def test_a_stopped_job_continues_past_half_a_line(data, tmp_path):
    predict(LastWord(), data, PROMPTER, whole := tmp_path / "whole.jsonl")
    output = tmp_path / "out.jsonl"
    for expected in ("three", "two"):
        with pytest.raises(KeyboardInterrupt):
            predict(model := LastWord(stop_after=1), data, PROMPTER, output)
        assert model.asked == [expected]
        output.write_bytes(output.read_bytes() + b'{"id": "mess')
    predict(LastWord(stop_after=1), data, PROMPTER, output)
    assert output.read_bytes() == whole.read_bytes()


def test_stored_predictions_are_kept(data, tmp_path):
    stored = shutil.copy(Path(__file__).parents[1] / "annotations/stored/predictions-1.jsonl", tmp_path / "out.jsonl")
    assert predict(LastWord(stop_after=0), data, PROMPTER, stored)[2].output == answer(
        ("A", "b", "three"), ("A", "b", "absent")
    )


def test_another_models_predictions_are_dropped_only_on_request(data, tmp_path):
    predict(LastWord(), data, PROMPTER, output := tmp_path / "out.jsonl")
    before = output.read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        predict(LastWord("other"), data, PROMPTER, output)
    assert output.read_bytes() == before
    predict(other := LastWord("other"), data, PROMPTER, output, overwrite=True)
    assert (len(other.asked), len(read_jsonl(output))) == (3, 4)


def test_an_input_or_a_strangers_file_is_never_written(data, tmp_path):
    (tmp_path / "link").symlink_to(data)
    write_jsonl(tmp_path / "notes", [{"id": 1, "output": "mine"}])
    for name, cause in (
        ("link", "also an input"),
        ("notes", "did not write"),
        (".", "did not write"),
        ("a.csv", "JSON"),
    ):
        with pytest.raises(UserError, match=cause):
            predict(LastWord(), data, PROMPTER, tmp_path / name, overwrite=True)
    assert read_jsonl(tmp_path / "notes") == [{"id": 1, "output": "mine"}]


def test_a_second_job_on_the_same_output_is_refused(data, tmp_path):
    class Nested(LastWord):
        def replies(self, messages, prompter):
            return predict(LastWord(), data, PROMPTER, tmp_path / "out.jsonl")

    with pytest.raises(UserError, match="Another job"):
        predict(Nested(), data, PROMPTER, tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("text", "spans", "starts"),
    [
        ("Sore arm. Sore leg.", ["Sore", "Sore", "Sore"], [0, 10, 0]),
        ("Bye for now. Bye", ["Bye for now.", "Bye"], [0, 13]),
        ("a cough, then a cough", ["then", "cough", "absent", "cough"], [9, 16, None, 2]),
        ("low dose aspirin", ["low dose aspirin", "aspirin"], [0, 9]),
    ],
)
def test_spans_take_successive_places(tmp_path, text, spans, starts):
    class Fixed(LastWord):
        def replies(self, messages, prompter):
            yield 0, Reply(answer(*(("A", "b", span) for span in spans)), False)

    predict(Fixed(), write_jsonl(tmp_path / "data.jsonl", [{"text": text}]), PROMPTER, tmp_path / "out.jsonl")
    assert [one["start"] for one in read_jsonl(tmp_path / "out.jsonl")[0]["triples"]] == starts


def test_rows_in_memory_are_those_of_the_file(data, tmp_path):
    found = predict_messages(LastWord(), read_messages(data, None), PROMPTER)
    assert list(tmp_path.iterdir()) == [data]
    assert found.replies() == predict(LastWord(), data, PROMPTER, output := tmp_path / "out.jsonl")
    assert [row | {"format_version": 1} for row in found.rows()] == read_jsonl(output)


def test_a_blank_message_gets_the_empty_answer_without_the_model():
    found = predict_messages(model := LastWord(), [Message("1", ""), Message("2", "a"), Message("3", " \n")], PROMPTER)
    assert (model.asked, found.replies()[::2]) == (["a"], [Reply(answer(), False)] * 2)
    assert [row["triples"] for row in found.rows()][::2] == [[], []]


def test_overwrite_keeps_the_same_local_models_replies_to_unchanged_messages(data, tmp_path):
    predict(LastWord(), data, PROMPTER, output := tmp_path / "out.jsonl")
    write_jsonl(data, [{"text": "three"}, {"text": "four"}])
    predict(model := LastWord(), data, PROMPTER, output, overwrite=True)
    assert (model.asked, len(read_jsonl(output))) == (["four"], 2)
