"""`pvminer-fast run` through the command line: from annotated text to a scored model, with each stage's seconds."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

from benchmarks.cases import models
from benchmarks.cases.prediction.tasks import with_copied_spans
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.cases.words import spell, spell_triples, words
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.outputs import write_rows
from pvminer_fast.annotations.triples import Triple
from pvminer_fast.pipeline.ledger import LEDGER_FILE
from pvminer_fast.planning.workloads import make_examples


def write_run(folder: Path, model: str, workload: str, messages: int, precision: str) -> dict[str, Any]:
    """The model, the annotated messages and their codebook. Returns a config that otherwise has the defaults."""
    shape = MODELS[model]
    models.save_model(shape, device.DTYPES[precision], folder / "model")
    examples, spellings = make_examples(WORKLOADS[workload], shape.vocabulary, messages), words(shape.vocabulary)
    answers = with_copied_spans(examples)
    rows: list[dict[str, Any]] = [
        {"id": example.id, "text": spell(example.rest, spellings), "annotations": spell_triples(answer, spellings)}
        for example, answer in zip(examples, answers, strict=True)
    ]
    write_rows(folder / "messages.jsonl", rows)
    codebook = Codebook.of(Triple(*map(str.strip, one.values())) for row in rows for one in row["annotations"])
    (folder / "codebook.yaml").write_text(codebook.model_dump_json(), encoding="utf-8")
    template = spell(examples[0].instruction, spellings) + "\n{{ text }}"
    return {
        "model": str(folder / "model"),
        "output_dir": str(folder / "run"),
        "data": {
            "train": str(folder / "messages.jsonl"),
            "codebook": str(folder / "codebook.yaml"),
            "template": template,
        },
        "training": {"epochs": 3, "precision": precision},
        # A model with random weights may never end its reply.
        "predict": {"max_new_tokens": round(mean(len(answer.ids) for answer in answers)), "precision": precision},
    }


def whole_run(recorder: Recorder, model: str, workload: str, messages: int) -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        recorder.measuring("run", model=model, workload=workload, messages=messages) as row,
    ):
        folder = Path(name)
        config = write_run(folder, model, workload, messages, recorder.precision)
        (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
        device.release()
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pvminer_fast", "run", "--config", folder / "config.yaml"], check=True)
        row.seconds = [time.perf_counter() - start]
        ledger, findings = (json.loads((folder / "run" / file).read_bytes()) for file in (LEDGER_FILE, "check.json"))
        row.values = {"stages": ledger.get("seconds", {}), "max_new_tokens": config["predict"]["max_new_tokens"]}
        row.values |= {key: findings["splits"]["train"][key] for key in ("prompt_tokens", "answer_tokens")}
