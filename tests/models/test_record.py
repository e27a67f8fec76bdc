"""A trained model knows its prompt and its base."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import pvminer_fast
from pvminer_fast import UserError
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.files import write_pairs
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.predict import predict
from pvminer_fast.training.export import export
from tests.annotations.support import answer, write_jsonl

TEMPLATE = "{{ labels }}\nDirection: {{ direction }}\n{{ text }}"
LABELS = [{"Code": "Cost", "Sub-code": "Rent", "Span": "rent"}]
ROWS = [
    {"text": f"My rent is {size}.", "TO_PAT_YN": way, "annotations": LABELS}
    for size, way in zip("12", "YN", strict=True)
]
TEXTS = [row["text"] for row in ROWS]
SHORT = {"max_new_tokens": 5, "precision": "fp32"}


@pytest.fixture
def train(one_rank, tiny_qwen, tmp_path):
    """Trains a step under a prompt of the user's own, whose files are gone afterwards."""

    def trained(data=ROWS, name="out", **changes):
        (book := tmp_path / "book.yaml").write_text("codes: {Cost: {sub_codes: [Rent, Food]}, Other: }")
        (template := tmp_path / "prompt.jinja").write_text(TEMPLATE)
        if data == "pairs":
            data = tmp_path / "pairs.jsonl"
            write_pairs(write_jsonl(tmp_path / "a.jsonl", ROWS), Prompter(Codebook.load(book), TEMPLATE), data)
        config = {
            "model": tiny_qwen,
            "output_dir": tmp_path / name,
            "data": {"train": data, "codebook": book, "template": template, "system": "Be exact."},
            "objective": "sft",
            "training": {"max_steps": 1, "precision": "fp32", "learning_rate": 0.01},
        }
        result = pvminer_fast.train(config | changes)
        book.unlink(), template.unlink()
        return result

    return trained


def outputs(model, data=ROWS, **options):
    return [row["output"] for row in pvminer_fast.predict(model, data, **SHORT, **options)]


@pytest.mark.parametrize("kind", ["adapter", "export", "all weights", "pairs"])
def test_predict_uses_the_trained_prompt_and_needs_a_flag_for_another(train, tmp_path, kind):
    model = train("pairs" if kind == "pairs" else ROWS, **({"lora": None} if kind == "all weights" else {}))
    if kind == "export":
        export(str(model), model := tmp_path / "merged")
    book = Codebook.model_validate({"codes": {"Cost": {"sub_codes": ["Rent", "Food"]}, "Other": None}})
    spelt_out = {"codebook": book, "template": TEMPLATE + "\n", "system": "Be exact."}
    assert pvminer_fast.predict(model, ROWS, **SHORT) == pvminer_fast.predict(model, ROWS, **SHORT, **spelt_out)
    for data, options, cause in [
        (ROWS, {"codebook": "pv-miner"}, "--codebook is another"),
        (ROWS, {"template": "Label: {{ text }}"}, "--template is another"),
        (ROWS, {"system": ""}, "--system is another"),
        (TEXTS, {}, r"2 message\(s\), the first being row 1, have no TO_PAT_YN"),
        ([{"query": "Label this."}], {}, "a `query` of their own"),
    ]:
        with pytest.raises(UserError, match=f"{cause}.*--other-prompt"):
            outputs(model, data, **options)
        assert len(outputs(model, data, other_prompt=True, **options)) == len(data)
    with pytest.raises(UserError, match="--codebook is another"):
        predict(LocalModel(str(model)), ROWS, Prompter(Codebook.load("pv-miner")), tmp_path / "out.jsonl")


def test_a_direction_that_training_never_showed_stays_out_of_the_prompt(train):
    model = train([{"text": text, "annotations": LABELS} for text in TEXTS])
    with_direction, without = (pvminer_fast.predict(model, data, **SHORT) for data in (ROWS, TEXTS))
    assert [row["key"] for row in with_direction] == [row["key"] for row in without]


def test_a_model_of_whole_prompts_is_not_given_bare_texts(train):
    model = train([{"query": f"Label: {text}", "answer": answer()} for text in TEXTS])
    assert len(outputs(model, [{"query": "Label: hi"}])) == 1
    with pytest.raises(UserError, match="have no `query`"):
        outputs(model, TEXTS)
    with pytest.raises(UserError, match="marker of the chat template"):
        outputs(model, [{"query": "<|im_start|>user\nLabel: hi"}])


def test_pairs_with_a_prompt_of_their_own_record_none(train):
    model = train([{"prompt": "Label: my rent", "chosen": answer(("Cost", "Rent", "rent"))}])
    with pytest.raises(UserError, match="does not record its prompt"):
        outputs(model)
    assert outputs(model, codebook="pv-miner") == outputs(model, codebook="pv-miner", system="Be exact.")


def test_a_base_is_known_by_its_weights_and_can_be_named_anew(train, tiny_qwen, tmp_path):
    adapter = train(model=shutil.copytree(tiny_qwen, base := tmp_path / "base"))
    wanted, moved = outputs(adapter), base.rename(tmp_path / "moved")
    uses = [
        lambda base: outputs(adapter, base=base),
        lambda base: export(str(adapter), tmp_path / "merged", base=base),
        lambda base: train(name="further", model=adapter, base_model=base),
    ]
    for use in uses:
        with pytest.raises(UserError, match="Name its base with --base"):
            use(None)
    weights = load_file(shutil.copytree(moved, base) / "model.safetensors")
    save_file({name: torch.zeros_like(value) for name, value in weights.items()}, base / "model.safetensors")
    for use in uses:
        with pytest.raises(UserError, match="trained on other weights"):
            use(None)
    assert uses[0](str(moved)) == wanted
    uses[1](str(moved))
    assert outputs(tmp_path / "merged") == wanted
    assert outputs(uses[2](str(moved)))
    with pytest.raises(UserError, match="are for an adapter"):
        outputs(tmp_path / "merged", base=moved)
