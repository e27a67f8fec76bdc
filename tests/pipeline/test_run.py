import base64
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.config import load_config
from pvminer_fast.errors import UserError
from pvminer_fast.files.locks import lock_folder
from pvminer_fast.pipeline import processes, stages
from pvminer_fast.pipeline import run as whole
from pvminer_fast.pipeline.ledger import Ledger
from pvminer_fast.pipeline.predicting import SharedModel
from pvminer_fast.pipeline.results import Results
from pvminer_fast.pipeline.timing import read_timing
from tests.annotations.support import MARKER, answer, read_jsonl, write_jsonl


@pytest.fixture
def again(finished, tmp_path, monkeypatch):
    """Runs a copy of the finished run again, and returns which of the stages that hold a model it started.

    Training is replaced by the finished run's result under another name, and prediction by `replies`.
    """
    monkeypatch.chdir(shutil.copytree(finished.folder, tmp_path / "copy"))
    started = []

    def train(config):
        started.append(config.output_dir.name)
        shutil.copytree(finished.out / config.output_dir.name, config.output_dir, dirs_exist_ok=True)
        for adapter in config.output_dir.glob("**/adapter_config.json"):
            adapter.with_name("tokenizer_note").write_text(config.model_dump_json())

    def predict(shared, model, base, data, output, watch, decoding):
        started.append(output.stem)
        rows = read_jsonl(data)
        write_jsonl(output, [{"id": row["id"], "output": run.replies(output.stem, row)} for row in rows])

    def run(*overrides):
        started.clear()
        whole.run(load_config("config.yaml", overrides))
        return list(started)

    run.replies = lambda name, row: answer()
    monkeypatch.setattr(stages, "train_in_process", train)
    monkeypatch.setattr(SharedModel, "predict", predict)
    return run


def readable(report):
    """The page with its images' text."""
    page = report.read_text()
    return page + "".join(base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]+)"', page))


def test_the_command_goes_through_every_stage(finished):
    assert "predict --model=out/model --data FILE" in finished.log
    assert all((finished.out / name).exists() for name in whole.outputs(load_config(finished.folder / "config.yaml")))
    sft, preference = (read_jsonl(finished.out / name / "metrics.jsonl") for name in ("sft", "preference"))
    assert (len(sft), len(preference)) == (3, 2)
    assert preference[0]["rewards/margins"] == pytest.approx(0, abs=1e-4)
    trained_on = json.loads((finished.out / "preference/resolved_config.json").read_text())["config"]["model"]
    assert Path(trained_on) == finished.out / "sft/adapter"
    train = {row["id"] for row in read_jsonl(finished.out / "data/train.jsonl")}
    assert {row["id"] for row in read_jsonl(finished.out / "pairs.jsonl")} == train
    assert Results.load(finished.out / "results.json").models["preference"].test.rates.cut_off == 1


def test_the_output_and_the_report_show_the_seconds_that_the_ranks_measured(finished):
    timing = read_timing(finished.out)
    assert timing.stages["preference"].keys() >= {"start-up", "reference pass", "steps", "validation", "saving"}
    steps = sum(line["step_seconds"] for line in read_jsonl(finished.out / "sft/metrics.jsonl"))
    assert timing.stages["sft"]["steps"] >= steps and "reference pass" not in timing.stages["sft"]
    assert min(seconds for parts in timing.stages.values() for seconds in parts.values()) >= 0
    assert re.search(rf"total +{timing.total:,.1f}", finished.log)
    assert f"<th>sft</th><td>{sum(timing.stages['sft'].values()):,.1f}</td>" in readable(finished.out / "report.html")
    assert not list(finished.out.rglob(".seconds*"))


def test_text_stays_in_private_files(finished):
    holders = [path for path in finished.out.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]
    assert {path.name for path in holders} == {"train.jsonl", "validation.jsonl", "test.jsonl", "pairs.jsonl"}
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
    assert MARKER not in finished.log + readable(finished.out / "report.html")


def test_nothing_is_redone_for_settings_that_change_no_result(again):
    before = {name: Path("out", name).stat().st_mtime_ns for name in whole.outputs(load_config("config.yaml"))}
    assert again("training.save_every=1", "training.offload=all", "predict.batch_size=1", "launcher=srun") == []
    assert {name: Path("out", name).stat().st_mtime_ns for name in whole.outputs(load_config("config.yaml"))} == before


AFTER_PAIRS = ["preference", "preference-validation", "preference-test"]
SFT_VALIDATION = ["sft-adapter-validation", "sft-step-00000001-validation"]
EVERYTHING = ["sft", *SFT_VALIDATION, "preference", "preference-validation", "preference-test", "sft-test"]


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("objective.beta=0.1", AFTER_PAIRS),
        ("pairs.kinds=[extra]", AFTER_PAIRS),
        ("predict.max_new_tokens=7", [*SFT_VALIDATION, "preference-validation", "preference-test", "sft-test"]),
        ("sft.learning_rate=0.01", EVERYTHING),
        ("data.system=Be brief.", EVERYTHING),
        ("objective.name=sft", []),
    ],
)
def test_a_change_redoes_just_what_depends_on_it(again, monkeypatch, change, redone):
    monkeypatch.setattr(whole._Run, "_report", lambda *_: None)
    assert again(change) == redone


def test_other_test_messages_retrain_nothing(again):
    write_jsonl(Path("test.jsonl"), read_jsonl(Path("test.jsonl"))[1:])
    assert again() == ["preference-test", "sft-test"]
    assert "3 test" in Path("out/report.html").read_text()


RENT = [{"Code": "SDOH", "Sub-code": "EconomicStability", "Span": "rent"}]


def validating_on(count):
    rows = [{"id": str(at), "patient": f"v{at}", "text": f"rent {at}", "annotations": RENT} for at in range(count)]
    return f"data.validation={write_jsonl(Path('validation.jsonl'), rows)}"


@pytest.mark.parametrize(("better", "other"), [("preference", "sft"), ("sft", "preference")])
def test_validation_alone_chooses_the_exported_model(again, monkeypatch, better, other):
    exported = []
    monkeypatch.setattr(whole._Run, "_export", lambda self, model, rule: exported.append(model.parent.name))
    monkeypatch.setattr(whole._Run, "_report", lambda *_: None)
    right = ({"sft": SFT_VALIDATION[0], "preference": "preference-validation"}[better], f"{other}-test")
    again.replies = lambda name, row: json.dumps({"results": row["annotations"] if name in right else []})
    again(validating_on(20))
    assert exported == [better]
    assert ("did not beat" in Results.load(Path("out/results.json")).verdict) == (better == "sft")


def test_the_saved_adapter_that_does_best_on_validation_is_trained_further_and_exported(again, monkeypatch):
    exported = []
    monkeypatch.setattr(whole._Run, "_export", lambda self, model, rule: exported.append(model))
    again.replies = lambda name, row: json.dumps({"results": row["annotations"] if name == SFT_VALIDATION[1] else []})
    assert "preference" in again(validating_on(20))
    best = Path("out/sft/adapters/step-00000001").absolute()
    assert exported == [best]
    assert json.loads(Path("out/preference/adapter/tokenizer_note").read_text())["model"] == str(best)
    assert Results.load(Path("out/results.json")).models["sft"].validation.triple.f1 == 1
    assert "mean F1 100.0, 0.0 on validation, so sft/adapters/step-00000001 is used" in readable(
        Path("out/report.html")
    )


def test_an_earlier_sft_adapter_that_wins_on_a_few_messages_is_not_used(again):
    again.replies = lambda name, row: json.dumps({"results": row["annotations"] if name == SFT_VALIDATION[1] else []})
    again(validating_on(5))
    assert json.loads(Path("out/preference/adapter/tokenizer_note").read_text())["model"].endswith("sft/adapter")
    verdict = Results.load(Path("out/results.json")).verdict
    assert "100.0, 0.0 on validation, and none is clearly better than the last, so sft/adapter is used" in verdict


@pytest.mark.parametrize(("count", "won", "lost", "exported", "too_small"), [
    (20, 5, 4, "sft", True), (20, 3, 0, "sft", True), (20, 9, 0, "preference", False), (20, 0, 9, "sft", False),
    (600, 1, 0, "sft", False), (4, 2, 0, "sft", True),
])  # fmt: skip
def test_only_a_gain_whose_interval_excludes_zero_replaces_sft(
    again, monkeypatch, count, won, lost, exported, too_small
):
    monkeypatch.setattr(whole._Run, "_export", lambda *_: None)
    monkeypatch.setattr(whole._Run, "_report", lambda *_: None)

    def replies(name, row):
        right = range(lost, count // 2 + won) if name.startswith("preference") else range(count // 2)
        return json.dumps({"results": RENT if row["id"] in map(str, right) else []})

    again.replies = replies
    again(validating_on(count))
    results = Results.load(Path("out/results.json"))
    assert (results.models["preference"].validation.triple.f1 > results.models["sft"].validation.triple.f1) == (
        won > lost
    )
    assert (results.exported, f"({count} messages) is too small to tell" in results.verdict) == (exported, too_small)


def test_the_report_is_offline_and_shows_labels_and_asked_for_text_as_text(again):
    book = Codebook.load("pv-miner").model_dump()
    book["codes"]["<i>$\\x$\u75db"] = {}
    Path("book.yaml").write_text(json.dumps(book))
    again.replies = lambda name, row: answer(*(("<i>$\\x$\u75db", "None", one["Span"]) for one in row["annotations"]))
    again("data.codebook=book.yaml", "report.examples=2")
    page = readable(Path("out/report.html"))
    assert page.count(f"&lt;b&gt;{MARKER}&lt;/b&gt;") == 2
    assert page.count("&lt;i&gt;$\\x$\u75db</text>") == 2  # in each model's heat map
    assert not re.search(r'<[bi]>|<script|<link|(src|href)="(?!data:|#)', page)
    assert all(title in page for title in ("under the gate", "likelihood of the chosen", "F1 against frequency"))


def test_superseded_training_is_kept_and_comes_back(tmp_path):
    trained = []

    def train(key):
        def work(folder):
            trained.append(key)
            folder.mkdir()
            (folder / "adapter").write_text(key)

        return Ledger(tmp_path).stage("sft", key, work, result="adapter").read_text()

    assert [train(key) for key in "abab"] == [*"abab"]
    assert trained == [*"ab"]


def test_a_stage_that_failed_is_run_again_in_its_own_folder(tmp_path):
    def fail(folder):
        folder.mkdir()
        (folder / "checkpoint").touch()
        raise UserError

    with pytest.raises(UserError):
        Ledger(tmp_path).stage("sft", "key", fail, result="adapter")
    resume = lambda folder: (folder / "checkpoint").rename(folder / "adapter")  # noqa: E731
    assert Ledger(tmp_path).stage("sft", "key", resume, result="adapter").exists()


def test_inputs_strangers_files_and_other_runs_are_respected(again):
    with pytest.raises(UserError, match="is also an input"):
        again("data.test=out/data/test.jsonl", "data.group_by=null")
    Path("report.html").write_text("mine")
    with pytest.raises(UserError, match=r"report\.html exists, and this command did not write it"):
        again("output_dir=.")
    with lock_folder(Path("out")), pytest.raises(UserError, match="Another job"):
        again()
    with pytest.raises(UserError, match="holds pairs"):
        again("data.train=out/pairs.jsonl")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_trainer_and_stops_the_run(tmp_path, number):
    (launcher := tmp_path / "launcher.py").write_text(
        "import os, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        f"os.kill({os.getpid()}, {number})\n"
        f"signal.sigtimedwait([signal.SIGTERM], 30) and open({str(tmp_path / 'saved')!r}, 'w')\n"
    )
    config = load_config("demo", [f"launcher={sys.executable} {launcher}", f"output_dir={tmp_path}"])
    with pytest.raises(UserError, match="Stopped by a signal"):
        processes.train_in_process(config)
    assert (tmp_path / "saved").exists()


def test_a_score_that_does_not_apply_stays_out_of_the_choice_its_error_and_the_report(again, monkeypatch):
    monkeypatch.setattr(whole._Run, "_export", lambda *_: None)
    one = [{"Code": "SocioEmotionalBehaviour", "Sub-code": "None", "Span": "Sorry"}]
    for split in ("validation", "test"):
        rows = [{"patient": f"{split}{at}", "text": f"Sorry {split} {at}", "annotations": one} for at in range(20)]
        write_jsonl(Path(f"{split}.jsonl"), rows)
    wrong = answer(("CareCoordinationPatient", "None", "invented"))
    again.replies = lambda name, row: (
        json.dumps({"results": one}) if name.startswith("preference") or int(row["text"][-1]) % 2 else wrong
    )
    again("data.validation=validation.jsonl")
    results = Results.load(Path("out/results.json"))
    assert "mean F1 100.0 against 50.0" in results.verdict
    assert results.margin == pytest.approx(2.093 * (0.5 * 0.5 / 19) ** 0.5, rel=0.05)  # Student's t at 19
    page = Path("out/report.html").read_text()
    assert re.search(r"<th>Sub-code</th>(\s*<td[^>]*>-</td>){3}", page)
    assert "The Sub-code score does not apply" in page


def test_results_that_were_scored_by_other_rules_are_scored_again_without_a_model(again):
    path, report = Path("out/results.json"), Path("out/report.html")
    right, stale = path.read_text(), Results.load(path)
    stale.models["sft"].test.code.f1 = 0.123
    path.write_text(stale.as_json())
    report.write_text("12.3")
    assert again() == []
    assert (path.read_text(), "How well the model labels" in report.read_text()) == (right, True)


def test_class_weights_are_left_out_unless_the_config_asks_for_the_papers_method(small, monkeypatch):
    class Seen(Exception):
        pass

    def see(stages, folds):
        raise Seen(stages.config.objective)

    def objective(*overrides):
        with pytest.raises(Seen) as seen:
            whole.run(load_config(unnamed, overrides))
        return seen.value.args[0]

    unnamed = load_config(small | {"objective": None})
    monkeypatch.setattr(whole._Run, "run", see)
    paper = load_config(small).objective.model_dump()
    assert paper["class_weights"] == "inverse_frequency" and unnamed.objective.model_dump() == paper
    assert objective().model_dump() == paper | {"class_weights": "none"}
    assert objective().title == "pvminer, no class weights"
    assert objective("objective.beta=0.3").model_dump() == paper | {"class_weights": "none", "beta": 0.3}
    assert objective("objective.name=pvminer").model_dump() == paper
    assert objective("objective.class_weights=inverse_frequency").model_dump() == paper
    assert objective("objective.class_weight_power=0.5").model_dump() == paper | {"class_weight_power": 0.5}
