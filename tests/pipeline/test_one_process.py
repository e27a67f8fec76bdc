"""The stages of a run share a process. Each must leave it as it found it, and stop on a signal."""

import gc
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import pvminer_fast
from pvminer_fast.config import load_config
from pvminer_fast.errors import Stopped
from pvminer_fast.files.stopwatch import Stopwatch
from pvminer_fast.pipeline.predicting import SharedModel
from pvminer_fast.pipeline.results import Results
from pvminer_fast.pipeline.timing import read_timing
from pvminer_fast.training.stopping import stopping_at_once
from tests.annotations.support import answer, read_jsonl, write_jsonl
from tests.support import faults, forked, launch
from tests.support.jobs import steps_logged


def tensor_bytes():
    """Of all that Python can reach or has not collected yet. Nothing is collected here."""
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@pytest.mark.parametrize(
    "change",
    [
        "seed=0",
        "lora=null",
        "training.shard_weights=true",
        "training.offload=all",
        "objective={name: reward, samples: 2}",
    ],
)
def test_training_leaves_no_tensor_behind(small, change):
    gc.collect()
    before = tensor_bytes()
    pvminer_fast.train(small, change)
    assert tensor_bytes() - before < 1024


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_run_gives_the_gpus_memory_back(small):
    """The first run leaves cuBLAS's workspaces. Each new stream for CUDA graphs may add some of 32 MiB."""
    settings = small | {"training": small["training"] | {"precision": "bf16", "max_steps": 8}}
    pvminer_fast.run(settings)
    before = torch.cuda.memory_reserved()
    pvminer_fast.run(settings, "seed=1")
    assert torch.cuda.memory_reserved() - before <= 256 << 20


@pytest.mark.slow
def test_training_leaves_no_rank_variable_and_a_launcher_then_works(small, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    pvminer_fast.run(small, "objective.name=sft")
    assert not [
        name for name in os.environ.keys() - before.keys() if "RANK" in name or "WORLD" in name or "GLOO" in name
    ]
    launcher = f"launcher={sys.executable} -m torch.distributed.run --master-port {launch.free_port()}"
    assert list(pvminer_fast.run(small, launcher).models) == ["sft", "preference"]


def test_the_allocator_is_set_before_torch_is_imported(small):
    code = (
        "import os, sys, pvminer_fast\n"
        "def hook(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch':\n"
        "        print(os.environ.get('PYTORCH_CUDA_ALLOC_CONF'), flush=True), os._exit(0)\n"
        f"sys.addaudithook(hook), pvminer_fast.run({small!r})"
    )
    variables = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables) == b"expandable_segments:True\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="forks after importing DeepSpeed")
def test_a_signal_stops_each_stage_with_status_75_and_the_run_ends_as_an_unbroken_one(small, tmp_path):
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(small))
    out, seconds = Path(small["output_dir"]), []
    for function, number, said in [
        ("pipeline.stages.check", signal.SIGTERM, "(SIGTERM)"),
        ("training.trainer.Trainer.step", signal.SIGUSR1, "after step 1"),
        ("training.trainer.Trainer.step", signal.SIGTERM, "after training"),
        ("inference.local.LocalModel.replies", signal.SIGUSR1, "in prediction"),
        ("training.trainer.Trainer.logprobs", signal.SIGTERM, "in the reference pass"),
    ]:
        prepare = partial(faults.before, function, partial(signal.raise_signal, number))
        statuses, output = forked.run("run", "--config", path, prepare=prepare)
        assert statuses == [75] and f"Stopped by a signal {said}" in output, output
        seconds.append(read_timing(out).stages.get("sft", {}).get("steps", 0))
    assert seconds[0] < seconds[1] < seconds[2] == seconds[4]
    for folder in (out, unbroken := tmp_path / "unbroken"):
        statuses, output = forked.run("run", "--config", path, f"output_dir={folder}")
        assert statuses == [0] and steps_logged(folder / "sft") == 2, output
    for name in ("preference/adapter/adapter_model.safetensors", "predictions/sft+vote-test.jsonl"):
        assert (out / name).read_bytes() == (unbroken / name).read_bytes()
    untimed = {"vote": {"seconds", "greedy_seconds"}}
    first, second = (Results.load(folder / "results.json").model_dump(exclude=untimed) for folder in (out, unbroken))
    assert first == second


def test_a_stop_is_not_lost_where_a_library_catches_it():
    with pytest.raises(Stopped, match="in prediction"), stopping_at_once("in prediction"):
        try:
            signal.raise_signal(signal.SIGUSR1)
        except BaseException:
            raise RuntimeError("the library's own") from None


@pytest.mark.parametrize("constrained", [False, True])
def test_the_configs_predict_section_reaches_the_model(tiny_qwen, tmp_path, constrained):
    config = load_config("demo", [f"predict.constrained={constrained}", "predict.max_new_tokens=5"])
    data, output = write_jsonl(tmp_path / "data.jsonl", [{"text": "Hello"}]), tmp_path / "out.jsonl"
    SharedModel(config).predict(tiny_qwen, None, data, output, Stopwatch("rest"), config.predict.greedy)
    assert (read_jsonl(output)[0]["output"] == answer()) == constrained
    assert ("constrained" in config.predict.result_settings) == constrained
