import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import yaml

from pvminer_fast import training
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.annotations.triples import Triple, serialise
from pvminer_fast.config import load_config, shipped_configs
from pvminer_fast.config.arms import NAMED_ARMS
from pvminer_fast.errors import UserError
from pvminer_fast.pipeline import stages
from pvminer_fast.pipeline.compare import arm_settings, compare
from pvminer_fast.pipeline.comparison import Comparison, Trial
from pvminer_fast.pipeline.comparison_views import as_markdown
from tests.annotations.support import MARKER, read_jsonl, write_jsonl
from tests.support.launch import environment


def note_training(patch, started):
    def train(config):
        started.append(f"{config.output_dir.parent.name}/{config.output_dir.name}")
        training.train(config)

    patch.setattr(stages, "train_in_process", train)


@pytest.fixture(scope="module")
def compared(tiny_qwen, one_rank, tmp_path_factory):
    """Every named arm, really trained and scored on a tiny model."""
    folder = tmp_path_factory.mktemp("compare")
    rows = [row | {"text": f"{row['text'][:300]} {MARKER}"} for row in read_jsonl(resolve("sample"))]
    rows = [row for row in rows if all(one["Span"] in row["text"] for one in row["annotations"])][:8]
    settings = {
        "model": str(tiny_qwen),
        "output_dir": str(folder / "out"),
        "data": {"train": str(write_jsonl(folder / "train.jsonl", rows)), "template": "{{ text }}"},
        "split": {"validation": 0.25, "test": 0.25},
        "training": {"max_steps": 2, "examples_per_step": 2, "precision": "fp32", "learning_rate": 0.01},
        "predict": {"max_new_tokens": 12, "samples": 2},
        "objective": {"name": "reward", "samples": 2},
        "compare": {"arms": list(NAMED_ARMS), "votes": ["sft", "reward"]},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    compare(load_config(folder / "config.yaml"))
    return folder


def test_arms_share_one_sft_model_one_set_of_pairs_and_one_reference(compared):
    seed = compared / "out/seed-0"
    configs = {arm: json.loads((seed / f"arm-{arm}/resolved_config.json").read_text())["config"] for arm in NAMED_ARMS}
    assert {config["model"] for config in configs.values()} == {str(seed / "sft/adapter")}
    pairs = {arm: Path(config["data"]["train"]).name for arm, config in configs.items()}
    assert pairs == dict.fromkeys(NAMED_ARMS, "pairs.jsonl") | {
        "no-confusions": "pairs-no-confusions.jsonl",
        "reward": "train.jsonl",
    }
    assert list(seed.glob("**/reference/*")) == list(seed.glob("reference/*"))
    assert len(list(seed.glob("reference/*"))) == 1


def test_each_arm_trains_its_own_objective_for_as_many_steps(compared):
    logs = {arm: read_jsonl(compared / f"out/seed-0/arm-{arm}/metrics.jsonl") for arm in NAMED_ARMS}
    assert {len(log) for log in logs.values()} == {2}
    first = {arm: log[0] for arm, log in logs.items()}
    assert first["sft-continued"]["pairs"] == 0
    assert first["dpo"]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert first["ipo"]["loss"] == pytest.approx(1, abs=1e-4)
    assert first["no-class-weights"]["loss/preference"] == pytest.approx(math.log(2), abs=1e-4)
    assert first["no-gate"]["loss/gate"] == 0 < first["pvminer"]["loss/gate"]
    assert len({log[1]["loss"] for arm, log in logs.items() if arm != "no-confusions"}) == len(logs) - 1


def test_the_command_finds_the_work_done_and_shows_no_text(compared):
    trained = {path: path.stat().st_mtime_ns for path in compared.glob("out/seed-0/**/*.safetensors")}
    command = [sys.executable, "-m", "pvminer_fast", "compare", "--config", compared / "config.yaml"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {path: path.stat().st_mtime_ns for path in trained} == trained
    written = [(compared / f"out/comparison.{kind}").read_text() for kind in ("json", "md", "svg")]
    assert all(arm in text for arm in (*NAMED_ARMS, "sft+vote", "reward+vote") for text in written)
    assert "Validation: 2 messages, seed 0" in done.stdout
    assert re.search(r"arm-dpo +\d+\.\d +\d+% +start-up", done.stdout)
    assert MARKER not in "".join([done.stdout, done.stderr, *written])


def test_a_new_seed_or_arm_trains_only_itself_and_keeps_the_splits(compared, tmp_path, monkeypatch):
    out, started = shutil.copytree(compared / "out", tmp_path / "out"), []
    note_training(monkeypatch, started)
    changes = ["compare={seeds: [0, 1], votes: [sft], arms: [dpo, {soft: {objective: {name: dpo, beta: 0.1}}}]}"]
    found = compare(
        load_config(compared / "config.yaml", [f"output_dir={out}", "compare.splits=[validation]", *changes])
    )
    assert started == ["seed-0/arm-soft", "seed-1/sft", "seed-1/arm-dpo", "seed-1/arm-soft"]
    assert (out / "seed-0/data/test.jsonl").read_bytes() == (out / "seed-1/data/test.jsonl").read_bytes()
    assert list(found.splits) == ["validation"]
    assert not list(out.glob("seed-1/predictions/*-test.jsonl"))


def test_means_spreads_and_paired_intervals():
    """With one triple a message, F1 is accuracy, whose paired interval the normal approximation gives."""
    rng, codebook, count = np.random.default_rng(0), Codebook.load("pv-miner"), 400
    gold, wrong = (serialise([Triple("SDOH", "EconomicStability", span)]) for span in ("rent", "due"))
    messages = [Message(str(at), "rent due", (Triple("SDOH", "EconomicStability", "rent"),)) for at in range(count)]
    ease = rng.random(count)
    shares = {"sft": 0.5, "sft-continued": 0.55, "pvminer": 0.7}
    right = {arm: ease + rng.normal(0, 0.1, (2, count)) < share for arm, share in shares.items()}

    def trial(marks):
        return {"test": Trial.of(messages, [Reply(gold if mark else wrong, False) for mark in marks], codebook)}

    found = Comparison.of({seed: {arm: trial(marks[seed]) for arm, marks in right.items()} for seed in (0, 1)})
    arms = found.splits["test"].arms
    figure, accuracy = arms["pvminer"]["triple"], right["pvminer"].mean(1)
    assert (figure.mean, figure.deviation) == pytest.approx((fmean(accuracy), stdev(accuracy)))
    for other in ("sft", "sft-continued"):
        differences = right["pvminer"].mean(0) - right[other].mean(0)
        mean, half = differences.mean(), 1.96 * differences.std() / count**0.5
        assert figure.against[other].f1 == pytest.approx(mean)
        assert figure.against[other].interval == pytest.approx((mean - half, mean + half), abs=0.15 * half)
        mean_f1 = found.splits["test"].summaries["pvminer"]["mean"].against[other]  # the labels are always right
        assert [mean_f1.f1, *mean_f1.interval] == pytest.approx(np.array([mean, *figure.against[other].interval]) / 2)
    assert found.splits["test"].summaries["sft"]["macro_sub_code"].by_seed == [1, 1]
    assert [list(arms[arm]["triple"].against) for arm in ("sft", "sft-continued")] == [[], ["sft"]]
    assert f"| {100 * fmean(accuracy):.1f} ± {100 * stdev(accuracy):.1f} |" in as_markdown(found)


def test_an_arm_keeps_the_configs_tuning_only_under_the_same_objective():
    config = load_config("demo", ["objective.name=pvminer", "objective.beta=0.2"])
    objectives = {name: arm_settings(config, name, arm)["objective"] for name, arm in NAMED_ARMS.items()}
    assert (objectives["no-gate"].beta, objectives["no-gate"].weights.scaffold) == (0.2, 0)
    assert (objectives["dpo"].beta, objectives["dpo"].gate_weight, objectives["dpo"].weights.scaffold) == (0.5, 0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("compare.arms=[dop]", "`dop` is not a named arm"),
        ("compare.arms=[sft]", "use `sft-continued`"),
        ("compare.arms=[dpo, dpo]", "given twice"),
        ("compare.arms=[{../up: {}}]", "names files too"),
        ("compare.arms=[{mine: {objective: {bta: 1}}}]", r"compare\.arms\.mine\.objective: .* Did you mean `beta`"),
        ("compare.votes=[ipo]", "`votes` names `ipo`"),
        ("compare.seeds=[1, 1]", "given twice"),
    ],
)
def test_a_bad_arm_is_refused_before_anything_is_written(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        compare(load_config("demo", [f"output_dir={tmp_path / 'out'}", change]))
    assert not (tmp_path / "out").exists()


def test_the_full_study_has_every_named_arm():
    assert load_config(shipped_configs()["study-1.5b"]).compare.arms.items() >= NAMED_ARMS.items()
