"""Measure the host memory of a whole job with offload on CPU ranks, beside what `plan` allows for its tensors.

    python -m tests.planning.count_host_memory

It needs Linux, a few GiB and a few minutes. On a CPU the device's tensors are host memory too, so the peak is compared
with the sum of both models. A CPU pins nothing.
"""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource
from pvminer_fast.planning.host_memory import tensor_bytes
from tests.support import forked, launch
from tests.support.jobs import saved, tiny_job
from tests.support.pairs import write_pairs
from tests.support.tiny import save_tiny_model

RANKS, TOKENS = 2, 400


def peak(config):
    """Of all ranks together. A page that they share counts once."""
    processes, highest = forked.start("train", "--config", saved(config), ranks=RANKS), 0
    while all(process.poll() is None for process in processes):
        with suppress(psutil.Error):
            highest = max(highest, sum(psutil.Process(process.pid).memory_full_info().pss for process in processes))
        time.sleep(0.02)
    statuses, output = launch.finish(processes)
    assert statuses == [0] * RANKS, output
    return highest


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", MALLOC_MMAP_THRESHOLD_="65536")
    with tempfile.TemporaryDirectory() as name:
        data, tiny = write_pairs(Path(name, "pairs.jsonl")), save_tiny_model(Path(name, "tiny"), "llama")
        large = save_tiny_model(
            Path(name, "large"), "llama", hidden_size=768, intermediate_size=3072, num_hidden_layers=12
        )
        shape = ModelShape.from_config(ModelSource.resolve(str(large)).config.to_dict())
        for offload in ("optimizer", "all"):
            training = {"offload": offload, "max_steps": 2, "save_every": 1, "precision": "bf16", "recompute": True}
            settings = {"lora": None, "objective": "sft", "data": {"validation": None}, "training": training}
            idle, config = (tiny_job(at, Path(f"{at}-{offload}"), data, settings) for at in (tiny, large))
            model = MemoryModel(shape, None, RANKS, fused=False).placed(config, 2**40)
            figures = {
                "measured": peak(config) - peak(idle),
                "host model": tensor_bytes(model, config, RANKS),
                "device model": RANKS * model.peak(TOKENS, shape.layers),
            }
            print(f"offload {offload}, bytes a parameter of {shape.parameters:,}:", end="")
            print(*(f" {what} {size / shape.parameters:.1f}" for what, size in figures.items()), sep=",", flush=True)
