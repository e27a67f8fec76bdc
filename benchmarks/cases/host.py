"""Python's time in a step of one rank among many that split the instruction. With few tokens a rank, it counts."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.cases.our_steps import Variant, open_trainer, pretend_ranks, skip_reference
from benchmarks.cases.setups import model_shape
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.hidden import TreeArrays, TreePass
from pvminer_fast.training import ranks
from pvminer_kernels.tiles import HOPPER

_WARM_UPS, _REPEATS = 3, 15


def host(recorder: Recorder, model: str, count: int) -> None:
    """`model` has next to no width, so that what is left is the host's work."""
    torch.set_num_threads(1)
    pretend_ranks(count)
    depth = model_shape(model).layers

    def measure(part: str, call: Callable[[], object]) -> None:
        with recorder.measuring("host", precision="fp32", model=model, of=count, part=part) as row:
            for _ in range(_WARM_UPS + _REPEATS):
                start = time.process_time()
                call()
                row.seconds.append(time.process_time() - start)
            del row.seconds[:_WARM_UPS]

    with ranks.process_group():
        with open_trainer("fp32", model_shape(model, 1), "pv-miner-3", Variant(), 1, 1) as trainer:
            skip_reference(trainer)
            measure(
                "Spreading the step and building its batch, in a thread", partial(trainer.prepare, trainer.examples)
            )
            edges = trainer.prepare(trainer.examples).micro_batches[0].edges
        tree = TreePass(TreeArrays.of(edges).padded(), torch.device("cpu"))
        for last in {False, len(tree.read) > 0}:
            tree.layout(last).visits(HOPPER["attention"])
        measure("Writing a CUDA graph's inputs", lambda: tree.overwrite(TreeArrays.of(edges).padded()))
        own, team = torch.zeros(1), torch.zeros(count)
        measure(
            f"Calling {2 * depth} collectives",
            lambda: [dist.all_gather_into_tensor(team, own) for _ in range(2 * depth)],
        )
        for layers, shared in ((1, True), (depth, True), (depth, False)):
            variant = Variant({"training": {"share_instruction": shared}})
            with open_trainer("fp32", model_shape(model, layers), "tiny-shared", variant, 100, 1) as trainer:
                skip_reference(trainer)
                part = f"A step of depth {layers} without graphs{'' if shared else ', nothing shared'}"
                measure(part, partial(trainer.step, trainer.prepare(trainer.examples)))
