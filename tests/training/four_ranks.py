"""The scenarios of `test_deepspeed_keys`, which share one launch of four ranks."""

import json
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from pvminer_fast.config.schema import merge
from pvminer_fast.errors import UserError
from pvminer_fast.training import ranks, train
from tests.support import faults, jobs, lockstep, pairs


def zero(**settings):
    return {"deepspeed": {"zero_optimization": settings}}


ALL, SHARDED, HPZ = {"lora": None}, {"training": {"shard_weights": True}}, zero(zero_hpz_partition_size=2)
ON_HOST = {"device": "cpu", "pin_memory": False}
BUCKETS = zero(
    stage=3,
    overlap_comm=False,
    contiguous_gradients=True,
    reduce_bucket_size="3e3",
    allgather_bucket_size=500,
    sub_group_size=1000,
    stage3_prefetch_bucket_size="auto",
    stage3_param_persistence_threshold=600,
    stage3_model_persistence_threshold=2000,
    stage3_max_live_parameters=10**9,
    stage3_max_reuse_distance=10**9,
    stage3_gather_16bit_weights_on_model_save=True,
)
FETCHING = zero(reduce_scatter=False, stage3_use_all_reduce_for_fetch_params=True)
LOGS = {"deepspeed": {"steps_per_print": 1, "wall_clock_breakdown": True}}
EXACT = {
    "hpz, adapter": HPZ,
    "hpz, adapter, sharded, recomputed": HPZ | merge(SHARDED, {"training": {"recompute": True}}),
    "hpz, all weights": HPZ | ALL,
    "hpz, all weights, sharded": HPZ | ALL | SHARDED,
    "buckets, all weights": BUCKETS | ALL,
    "all-reduce, logs": merge(FETCHING, LOGS) | ALL,
    "offload": zero(
        offload_optimizer=ON_HOST, offload_param=ON_HOST, zero_hpz_partition_size=2, stage3_allgather_sequential=True
    ),
}
ROUNDED = {
    "sent in bf16": {"deepspeed": {"communication_data_type": "bf16"}},
    "sent in fp16": {"deepspeed": {"communication_data_type": "fp16"}},
    "summed in bf16": {"deepspeed": {"data_types": {"grad_accum_dtype": "bf16"}}},
}
CLIPPED = {"deepspeed": {"gradient_clipping": 0.01}}
RESUMED = {"resumed adapter": {}, "resumed, all weights, sharded": ALL | SHARDED}


@dataclass
class Scenarios:
    folder: Path
    base: Path
    adapter: Path

    def model(self, settings):
        return str(self.base if "lora" in settings else self.adapter)

    def resumed(self, name, settings):
        """The largest differences between a job with hpz, stopped after its first step, and a plain unbroken one."""
        data = ranks.on_first(lambda: pairs.write_pairs(self.folder / "pairs.jsonl"))
        settings = merge(settings, {"data": {"validation": None}, "training": {"max_steps": 2, "examples_per_step": 4}})
        plain, hpz = (
            jobs.tiny_job(self.model(settings), self.folder / f"{name}-{len(more)}", data, settings | more)
            for more in ({}, HPZ)
        )
        train(plain)
        faults.before("training.trainer.Trainer.step", partial(signal.raise_signal, signal.SIGUSR1))
        with suppress(UserError):
            train(hpz)
        assert jobs.steps_logged(hpz.output_dir) == 1
        train(hpz)

        def gap(read):
            return max(float(abs(value - read(hpz)[key]).max()) for key, value in read(plain).items())

        return {
            "reference": gap(lambda config: load_file(next(config.output_dir.glob("reference/*/*")))),
            "losses": max(abs(loss - jobs.losses(hpz)[step]) for step, loss in jobs.losses(plain).items()),
            "weights": gap(jobs.weights),
        }

    def run(self):
        results = {}
        with ranks.process_group():
            for name, settings in (EXACT | ROUNDED).items():
                short = {"model": self.model(settings), "objective": {"name": "dpo"}, "training": {"max_steps": 2}}
                short["training"]["max_steps"] -= name in ROUNDED
                results[name] = lockstep.compare(merge(short, settings))
            results |= {name: self.resumed(name, settings) for name, settings in RESUMED.items()}
            try:
                lockstep.start({"model": str(self.base), **zero(zero_hpz_partition_size=3)})
            except UserError as error:
                results["groups of 3"] = str(error)
            ranks.on_first(lambda: (self.folder / "results.json").write_text(json.dumps(results)))
        sys.exit()
