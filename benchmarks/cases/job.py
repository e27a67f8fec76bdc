"""A whole job as a user starts it: from text files and a model folder to a saved adapter, through `deepspeed`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.cases import models
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.cases.words import spell, spell_triples, words
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from benchmarks.harness.runner import ROOT
from pvminer_fast.planning.workloads import make_examples


def write_job(folder: Path, model: str, workload: str, examples: int, precision: str) -> Path:
    """The model, the pairs and the config of a three-epoch job. Returns the config's path."""
    models.save_model(MODELS[model], device.DTYPES[precision], folder / "model")
    generated = make_examples(WORKLOADS[workload], MODELS[model].vocabulary, examples)
    spellings = words(MODELS[model].vocabulary)
    instruction = spell(generated[0].instruction, spellings)
    with (folder / "pairs.jsonl").open("w", encoding="utf-8") as file:
        for example in generated:
            prompt = instruction + spell(example.rest, spellings)
            chosen, *others = (json.dumps({"results": spell_triples(one, spellings)}) for one in example.answers)
            file.writelines(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": o}) + "\n" for o in others)
    config = {
        "model": str(folder / "model"),
        "output_dir": str(folder / "run"),
        "data": {"train": str(folder / "pairs.jsonl")},
        "training": {"epochs": 3, "examples_per_step": WORKLOADS[workload].examples, "precision": precision},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return folder / "config.yaml"


def job(recorder: Recorder, model: str, workload: str, examples: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        recorder.measuring("job", model=model, workload=workload, examples=examples) as row,
    ):
        config = write_job(Path(folder), model, workload, examples, recorder.precision)
        device.release()
        metrics = Path(folder, "run", "metrics.jsonl")
        address = ["--master_addr", "127.0.0.1", "--master_port", os.environ["MASTER_PORT"]]
        launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus", "1", *address]
        start = time.perf_counter()
        with subprocess.Popen([*launcher, ROOT / "pvminer_fast" / "train.py", "--config", config]) as process:
            while process.poll() is None and not metrics.exists():
                time.sleep(0.1)
            before_steps = time.perf_counter() - start
        row.seconds = [time.perf_counter() - start]
        if process.returncode:
            raise RuntimeError("The job failed; its output is above.")
        steps = [json.loads(line) for line in metrics.read_bytes().splitlines()]
        row.values = {"steps": len(steps), "seconds_before_steps": before_steps}
        row.values |= {key: sum(step[key] for step in steps) for key in ("pairs", "step_seconds", "tokens/computed")}
        row.values["tokens/pairwise"] = sum(step["tokens/pairwise"] for step in steps)
