"""The converter, on small made-up files in the authors' layouts."""

import hashlib
import json
import subprocess
import sys

import openpyxl
import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.public_data import conversion
from pvminer_fast.public_data.__main__ import main

SPLITS = ("train", "validation", "test")
TEXT = "Severe rash and later fever may follow zorvax with milodrine in boys, and zorvax is not to blame."
HEADER = [None, "B2", "B4", "Turn", "Unit", "er_label_1", "ee_label_1", "er_label_2", "ee_label_2", "neg"]
CHAT = [
    [0, 0, "Hi. ", "greeting", None, None, None],
    [0, 0, "Hi.", "greeting", None, None, None],
    [0, 0, "Do you give?", "non-personal-Task-related-inquiry", None, "foot-in-the-door", None],
    [1, 0, "To whom?", None, "task-related-inquiry", None, "other"],
    [1, 1, 5, None, "provide-donation-amount", None, None],
    [0, 1, "Well.", "other", None, None, None],
    [1, 1, "It rains.", None, "off-task", None, None],
]


def mention(*pieces, after=0, **more):
    return {"text": [pieces], "start": [[TEXT.index(piece, after) for piece in pieces]], "entity_id": ["T1"], **more}


EVENTS = [
    {
        "event_type": "Potential_therapeutic_event",
        "Trigger": mention("blame"),
        "Treatment": {"text": [], "start": [], "Drug": mention("zorvax", after=50)},
        "Negated": mention("not", value=True),
    },
    {
        "event_type": "Adverse_event",
        "Trigger": mention("follow"),
        "Treatment": mention(
            "zorvax with milodrine", Combination=[{"Trigger": mention("with"), "Drug": mention("zorvax", "milodrine")}]
        ),
        "Subject": mention("boys", Gender=mention("boys"), Age=mention("boys")),
        "Effect": mention("Severe rash", "fever"),
        "Severity": mention("Severe", value="High"),
        "Speculated": mention("may", value=True),
    },
]


def phee_clone(folder, sizes=(1, 1, 1), **changes):
    (folder / "data/json").mkdir(parents=True)
    for name, size in zip(("train", "dev", "test"), sizes, strict=True):
        rows = ({"id": f"{name}_{n}", "context": TEXT, "annotations": [{"events": EVENTS}]} for n in range(size))
        (folder / f"data/json/{name}.json").write_text("".join(json.dumps(row | changes) + "\n" for row in rows))
    return folder


def persuasion_clone(folder, header=HEADER, chat=CHAT):
    book = openpyxl.Workbook()
    book.active.append(header)
    for number, (dialogue, cells) in enumerate((f"d{n}_live", cells) for n in range(10) for cells in chat):
        book.active.append([number, dialogue, *cells, 0.5])
    (folder / "data/AnnotatedData").mkdir(parents=True)
    book.save(folder / "data/AnnotatedData/300_dialog.xlsx")
    return folder


def convert(name, clone):
    main([name, str(clone), str(clone / "out")])
    codebook = Codebook.load(clone / "out/codebook.yaml")
    names = [*SPLITS, *(f"{size}/{split}" for size in ("small", "medium") for split in SPLITS)]
    return codebook, {name: read_messages(clone / f"out/{name}.jsonl", codebook) for name in names}


def test_phee_events_become_triples_in_reading_order(tmp_path):
    codebook, splits = convert("phee", phee_clone(tmp_path))
    [message] = splits["validation"]
    assert (message.id, message.text) == ("dev_0", TEXT)
    assert message.triples == (
        ("Effect", "None", "Severe rash"),
        ("Severity", "High", "Severe"),
        ("Effect", "None", "fever"),
        ("Speculated", "None", "may"),
        ("Event", "Adverse_event", "follow"),
        ("Treatment", "Whole", "zorvax with milodrine"),
        ("Treatment", "Drug", "zorvax"),
        ("Treatment", "Combination", "with"),
        ("Treatment", "Drug", "milodrine"),
        ("Subject", "Whole", "boys"),
        ("Subject", "Age", "boys"),
        ("Subject", "Gender", "boys"),
        ("Negated", "None", "not"),
        ("Event", "Potential_therapeutic_event", "blame"),
    )
    assert list(codebook.codes) == ["Effect", "Event", "Negated", "Severity", "Speculated", "Subject", "Treatment"]
    assert codebook.sub_codes_of("Subject") == ["Age", "Gender", "Whole"]
    assert codebook.codes["Effect"].sub_codes == {}


def test_persuasion_turns_become_messages_and_a_dialogue_stays_in_one_split(tmp_path):
    _, splits = convert("persuasion", persuasion_clone(tmp_path))
    order = sorted((f"d{n}_live" for n in range(10)), key=lambda name: hashlib.sha256(name.encode()).hexdigest())
    for split, dialogues in zip(SPLITS, (order[:7], order[7:8], order[8:]), strict=True):
        turns = ("0_persuader", "0_persuadee", "1_persuadee", "1_persuader")
        assert [one.id for one in splits[split]] == [f"{name}_{turn}" for name in sorted(dialogues) for turn in turns]
    assert {message.text: list(message.triples) for message in splits["validation"]} == {
        "Persuader: Hi. Hi. Do you give?": [
            ("PersuaderAct", "greeting", "Hi."),
            ("PersuasiveInquiry", "task-related-inquiry", "Do you give?"),
            ("PersuasiveAppeal", "foot-in-the-door", "Do you give?"),
        ],
        "Persuadee: To whom?": [("PersuadeeAct", "task-related-inquiry", "To whom?")],
        "Persuadee: 5 It rains.": [("PersuadeeAct", "provide-donation-amount", "5"), ("OffTask", "None", "It rains.")],
        "Persuader: Well.": [],
    }


def test_subsets_are_evenly_spaced_and_repeat_nothing(tmp_path):
    _, splits = convert("phee", phee_clone(tmp_path, (3, 90, 1000)))
    assert splits["small/train"] == splits["train"]
    assert [message.id for message in splits["small/validation"]] == [f"dev_{n}" for n in range(90) if n % 3 != 2]
    assert splits["small/test"] == splits["test"][::10]
    assert (splits["medium/validation"], splits["medium/test"]) == (splits["validation"], splits["test"][::2])


def test_it_says_whether_the_data_is_the_studys(tmp_path, capsys, monkeypatch):
    _, splits = convert("phee", phee_clone(tmp_path))
    assert "these differ from the study's" in capsys.readouterr().err
    checksum = conversion.checksum({split: splits[split] for split in SPLITS})
    monkeypatch.setitem(conversion.DATA_SETS, "phee", conversion.DATA_SETS["phee"]._replace(checksum=checksum))
    convert("phee", tmp_path)
    assert "that the study used" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["codebook.yaml", "small/test.jsonl"])
def test_nothing_is_written_beside_a_file_of_the_users(tmp_path, name):
    theirs = tmp_path / "out" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} exists, and this command did not write it"):
        convert("phee", phee_clone(tmp_path))
    assert {path: path.read_text() for path in (tmp_path / "out").rglob("*.*")} == {theirs: "mine"}


@pytest.mark.parametrize(("name", "clone", "message"), [
    ("phee", lambda folder: phee_clone(folder, context="A " + TEXT), "row 1: a mention is not at its offset"),
    ("phee", lambda folder: phee_clone(folder, annotations=None), "row 1: not in the layout"),
    ("persuasion", lambda folder: persuasion_clone(folder, header=HEADER[:4]), "no `Unit` column"),
    ("persuasion", lambda folder: persuasion_clone(folder, chat=[[2, *CHAT[0][1:]]]), "row 2: `B4` must be 0 or 1"),
    ("persuasion", phee_clone, "300_dialog.xlsx: no such file"),
])  # fmt: skip
def test_other_files_are_refused_by_name(tmp_path, name, clone, message):
    with pytest.raises(SystemExit, match=message):
        convert(name, clone(tmp_path))
    assert not (tmp_path / "out").exists()


def test_the_module_is_a_command(tmp_path):
    command = [sys.executable, "-m", "pvminer_fast.public_data", "phee", phee_clone(tmp_path), tmp_path / "out"]
    assert "train: 1 messages, 14 triples" in subprocess.check_output(command, text=True)
