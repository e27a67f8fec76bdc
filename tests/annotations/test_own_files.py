"""A team's own headers, labels, context columns, documents, codebook sheets and several files."""

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from tests.annotations.support import MARKER, triple, workbook, write_csv, write_jsonl

BOOK = Codebook.load("pv-miner")
RENT = ("SDOH", "EconomicStability", "Rent is due.")
COLUMNS = {"text": "Message body", "Code": "Theme", "Span": "Quote", "id": "Ref"}
THEIRS = [
    ["Ref", "Message body", "Theme", "Quote", "text"],
    ["a", "Hi, all. Rent is due.", "SDOH > EconomicStability", "Rent is due.", "junk"],
    ["b", "Sent by mistake.", "", "", "junk"],
]


def examples(**data):
    config = load_config(
        {"model": "m", "output_dir": "o", "objective": "sft", "data": {"template": "{{ text }}"} | data}
    )
    return read_examples(None, config, grouped=True)


def seen(**data):
    return [(one.id, one.text, list(one.triples)) for one in examples(**data).messages]


@pytest.mark.parametrize("kind", ["csv", "xlsx", "jsonl"])
def test_columns_map_a_files_own_headers(tmp_path, kind):
    path = tmp_path / f"data.{kind}"
    if kind == "jsonl":
        write_jsonl(path, [dict(zip(THEIRS[0], line, strict=True)) for line in THEIRS[1:]])
    else:
        lines = [["Coded in March"], *THEIRS]
        write_csv(path, lines, delimiter=";") if kind == "csv" else workbook(lines).save(path)
    assert seen(train=path, columns=COLUMNS) == [("a", THEIRS[1][1], [RENT]), ("b", "Sent by mistake.", [])]
    with pytest.raises(UserError, match="no column `Direction`"):
        seen(train=path, columns=COLUMNS | {"TO_PAT_YN": "Direction"})


def test_our_csv_is_unguarded_under_a_retyped_header(tmp_path):
    lines = [["ID", "Text", "Code", "Sub-code", "Span", "Format Version"], ["a", "'=Rent is due.", *RENT, "1"]]
    assert seen(train=write_csv(tmp_path / "labels.csv", lines)) == [("a", "=Rent is due.", [RENT])]


def labelled(*labels, **row):
    row |= {"text": "Hello", "annotations": [{"Code": label, "Span": "Hello"} for label in labels]}
    return [one[:2] for one in read_messages([row], BOOK)[0].triples]


@pytest.mark.parametrize(
    "label",
    ["SDOH > EconomicStability", "economic stability", "Themes > SDOH > EconomicStability", "SDOH\\EconomicStability"],
)
def test_a_label_may_be_a_path_or_a_sub_code(label):
    assert labelled(label) == [RENT[:2]]


def test_a_label_three_deep_needs_only_its_own_name():
    book = Codebook.model_validate({"codes": {"Event": {"sub_codes": ["Life", "Life > Marry", "Trade > Remarry"]}}})
    row = {"text": "We wed.", "annotations": [{"Code": "marry", "Span": "wed"}]}
    assert list(read_messages([row], book)[0].triples) == [("Event", "Life > Marry", "wed")]


def test_a_sub_code_of_several_codes_needs_a_direction_or_its_code_beside_it():
    assert labelled("salutation", TO_PAT_YN="N") == [("PartnershipPatient", "salutation")]
    assert labelled("PartnershipProvider", "salutation") == [("PartnershipProvider", "salutation")]
    with pytest.raises(UserError, match=r"row 1: salutation is a Sub-code of Partnership\w+ and Partnership"):
        labelled("salutation")
    with pytest.raises(UserError, match="not in the codebook") as error:
        labelled(f"SDOH > {MARKER}")
    assert MARKER not in str(error.value)


def test_other_columns_stand_in_the_template_and_tell_equal_texts_apart(tmp_path):
    lines = [
        ["Parent post", "text", "Code", "Span"],
        ["Rent?", "Yes.", "EconomicStability", "Yes."],
        ["Tea?", "Yes.", "", ""],
    ]
    path, template = write_csv(tmp_path / "data.csv", lines), "Q: {{ parent_post }} A: {{ text }}"
    found = examples(train=path, template=template)
    assert [(one.prompt[0]["content"], "SDOH" in one.chosen) for one in found] == [
        ("Q: Rent? A: Yes.", True),
        ("Q: Tea? A: Yes.", False),
    ]
    copy = write_jsonl(tmp_path / "copy.jsonl", [message.as_row() for message in found.messages])
    assert [one.prompt for one in examples(train=copy, template=template)] == [one.prompt for one in found]
    for name, cause in {"thread": "no column `thread`", "Span": "`Span` cannot stand"}.items():
        with pytest.raises(UserError, match=cause):
            examples(train=path, template="{{ " + name + " }} {{ text }}")


@pytest.mark.parametrize("in_folder", [False, True])
def test_coded_segments_are_joined_to_their_documents(tmp_path, in_folder):
    texts = {"a": "Hi. Rent is due.", "b": "Nothing here."}
    documents = write_csv(tmp_path / "texts.csv", [["Document name", "text"], *texts.items()])
    if in_folder:
        (documents := tmp_path / "texts").mkdir()
        for name, text in texts.items():
            (documents / f"{name}.txt").write_text(text)
    lines = [
        ["Document name", "Code", "Segment"],
        ["a", "SDOH > EconomicStability", "Rent is due."],
        ["a", "EconomicStability", "Hi."],
    ]
    data = {
        "train": write_csv(tmp_path / "segments.csv", lines),
        "documents": documents,
        "columns": {"id": "Document name", "Span": "Segment"},
    }
    coded = ("a", texts["a"], [RENT, (*RENT[:2], "Hi.")])
    assert seen(**data) == [coded, ("b", texts["b"], [])]
    assert seen(**data, uncoded="skip") == seen(**data, test="other.csv") == [coded]
    write_csv(data["train"], [*lines, ["c", "SDOH", "x"]])
    with pytest.raises(UserError, match="row 4: its `id` is blank or names no document"):
        seen(**data)


def test_a_later_file_corrects_a_message_and_adds_others(tmp_path):
    def file(name, *rows):
        return write_jsonl(tmp_path / name, [{"id": at, "text": text, "annotations": own} for at, text, own in rows])

    first = file("a.jsonl", (1, "Rent is due.", []), (2, "Two", []))
    second = file("b.jsonl", (1, "Rent is due.", [triple(*RENT)]), (2, "Another two", []))
    assert seen(train=[first, second]) == [
        ("1", "Rent is due.", [RENT]),
        ("2", "Two", []),
        ("2 (file 2)", "Another two", []),
    ]
    with pytest.raises(UserError, match="files of pairs and of annotated"):
        seen(train=[first, write_jsonl(tmp_path / "c.jsonl", [{"prompt": "p", "chosen": "c", "rejected": "r"}])])


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_codebook_may_be_a_sheet(tmp_path, kind):
    lines = [
        ["Code", "Sub-code", "Definition", "Direction"],
        ["Advice", "", "What to do", "Y"],
        ["", "Rest", "Lie down", ""],
    ]
    lines += [["Advice > Visit", "", "", ""], ["Thanks", "", "", ""]]
    path = tmp_path / f"book.{kind}"
    write_csv(path, lines) if kind == "csv" else workbook(lines).save(path)
    advice = {"description": "What to do", "direction": "Y", "sub_codes": {"Rest": "Lie down", "Visit": ""}}
    assert Codebook.load(path) == Codebook.model_validate({"codes": {"Advice": advice, "Thanks": None}})
    for wrong, cause in (
        ([[*lines[0], "Example"], *lines[1:]], "Remove `Example`"),
        ([*lines, lines[1]], "row 6: it repeats"),
        ([["Label", "Meaning"], ["Advice", "What to do"]], "no header with a `Code` column"),
    ):
        with pytest.raises(UserError, match=cause):
            Codebook.load(write_csv(tmp_path / "wrong.csv", wrong))
