"""Whole steps of our trainer, as it is and with one part changed at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import islice
from typing import Any

import liger_kernel.ops  # noqa: F401 (the trainer imports it late, which would be during a case's turn)
import numpy as np
import torch.distributed as dist
from deepspeed import zero

from benchmarks.cases import models
from benchmarks.cases.setups import DATA_STEPS, WORKLOADS, model_shape
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.config import Config
from pvminer_fast.config.schema import merge
from pvminer_fast.costs.footprint import largest
from pvminer_fast.costs.speed import host_bound
from pvminer_fast.costs.traffic import Exchange
from pvminer_fast.costs.work import Work
from pvminer_fast.models.kernel_choice import Kernels, choose_kernels
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning.results import Result
from pvminer_fast.planning.workloads import make_examples
from pvminer_fast.training import ranks
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.model import random_model
from pvminer_fast.training.trainer import Step, Trainer
from pvminer_kernels.probe import Probe

_WARM_UPS = DATA_STEPS
_GRAPH_WARM_UPS = 20  # by then most sizes have their CUDA graph; the whole job's time includes recording them


@dataclass(frozen=True)
class Variant:
    config: dict[str, Any] = field(default_factory=dict)
    kernels: dict[str, Any] = field(default_factory=dict)
    shared: bool = True


VARIANTS = {
    "default": Variant(),
    "no-graphs": Variant({"training": {"cuda_graphs": False}}),
    "dpo": Variant({"objective": {"name": "dpo"}}),
    # SFT on every sequence of every pair is the work of a pairwise trainer, on our kernels.
    "no-tree": Variant({"objective": {"name": "sft"}, "training": {"cuda_graphs": False}}, shared=False),
    "torch-head": Variant(kernels={"head": "torch"}),
    "torch-attention": Variant(kernels={"attention": "torch", "trunk": None}),
    "torch-layers": Variant(kernels={"layers": "torch"}),
    "recompute": Variant({"training": {"recompute": True}}),
    "no-recompute": Variant({"training": {"recompute": False, "cuda_graphs": False}}),
    "apart": Variant({"training": {"share_instruction": False}}),
    "cut": Variant({"training": {"tokens_per_micro_batch": 1, "share_instruction": True}}),
    "cut-recompute": Variant({"training": {"tokens_per_micro_batch": 1, "share_instruction": True, "recompute": True}}),
    "nf4": Variant({"quantize": "nf4"}),
    "sharded": Variant({"training": {"shard_weights": True}}),
    "all-weights": Variant({"lora": None}),
    "all-weights-sharded": Variant({"lora": None, "training": {"shard_weights": True}}),
}


@cache
def _probed_kernels(shape: ModelShape, precision: str) -> Kernels:
    return choose_kernels("auto", Probe(device.DEVICE, device.DTYPES[precision]), shape, models.LORA_RANK)


def _unshared(examples: Examples) -> Examples:
    """An example for each side of each pair, with a first token of its own so that nothing is merged."""
    sides = [(each, answer) for each in examples for other in each.answers[1:] for answer in (each.answers[0], other)]
    return [
        TokenizedExample(str(index), np.array([index], np.int32), each.prompt[1:], (answer,))
        for index, (each, answer) in enumerate(sides)
    ]


@contextmanager
def open_trainer(
    precision: str, shape: ModelShape, workload: str, variant: Variant, steps: int, data_steps: int = DATA_STEPS
) -> Iterator[Trainer]:
    """With the weights, adapter and examples that the peers get."""
    size = WORKLOADS[workload].examples * ranks.count()
    examples: Examples = make_examples(WORKLOADS[workload], shape.vocabulary, data_steps * size)
    examples = examples if variant.shared else _unshared(examples)
    values = {
        "model": "random",
        "output_dir": "unused",
        "data": {"train": "generated"},
        "objective": {"name": WORKLOADS[workload].objective, "beta": models.DPO_BETA},
        "lora": {"rank": models.LORA_RANK, "alpha": models.LORA_ALPHA},
        "training": {
            "max_steps": steps,
            "examples_per_step": len(examples) // data_steps,
            "learning_rate": models.LEARNING_RATE,
            "precision": precision,
        },
    }
    config, model_config = Config.model_validate(merge(values, variant.config)), models.transformers_config(shape)
    kernels = replace(_probed_kernels(replace(shape, layers=len(shape.pattern)), precision), **variant.kernels)
    setup = Setup.resolve(config, model_config, kernels=kernels, nf4=bool(config.quantize))
    model = models.seed_weights(random_model(model_config, setup), partial(zero.GatheredParameters, modifier_rank=0))
    model = models.in_nf4(model) if config.quantize else model
    adapter = setup.adapter.flatten(models.seeded_adapter(shape)) if setup.adapter else None
    trainer = Trainer(setup, model, examples, adapter=adapter)
    with closing(trainer.engine):
        yield trainer


def describe_memory(trainer: Trainer, steps: Sequence[Step], peak: int) -> dict[str, Any]:
    """The peak that was seen, and all that the memory model needs to predict it."""
    passes = ([batch.edges for batch in step.micro_batches] for step in steps)
    footprint, recomputed = largest(trainer.setup.arranger, passes)
    return {
        "peak_bytes": peak,
        "largest": footprint.running._asdict(),
        "beside": {"waiting": footprint.waiting, "shared": footprint.shared, "held": footprint.held},
        "recomputed_layers": recomputed,
        "memory_model": asdict(trainer.setup.memory_model),
    }


def _time_steps(row: Result, trainer: Trainer, pairs: int, warm_ups: int, repeats: int) -> None:
    """A step's time runs from the end of the one before, so any wait for its batch counts."""
    setup, shape = trainer.setup, trainer.setup.memory_model.shape
    steps: list[Step] = []  # a replayed step allocates nothing, so the peak counts those of the warm-up too
    device.reset_peak()
    last = device.clock()
    for step in islice(trainer.steps(), warm_ups + repeats):
        trainer.step(step)
        steps.append(step)
        last, before = device.clock(), last
        row.seconds += [last - before] * (len(steps) > warm_ups)
    batches = [batch.edges for step in steps[warm_ups:] for batch in step.micro_batches]
    peak, own = device.peak(), sum(map(Work.of_tree, batches), Work()) / len(row.seconds)
    work = sum(ranks.from_all(own), Work())
    row.values |= describe_memory(trainer, steps, peak) | {
        "pairs": pairs,
        "work": asdict(work),
        "flops": work.flops(shape, setup.memory_model.lora_rank),
        "micro_batches": len(batches) / len(row.seconds),
        "exchange": Exchange.of(setup.arranger(steps[-1].examples))._asdict(),
        "kernels": setup.kernels.describe(setup.device),
        "matmul_rate": device.matmul_rate(row.settings["precision"]),
    }


def _replays(trainer: Trainer) -> bool:
    """Whether steps like the first run from CUDA graphs."""
    tokens = len(next(trainer.steps()).micro_batches[0].edges.nodes)
    return any(ranks.from_all(trainer.setup.uses_graphs and host_bound(trainer.setup.memory_model.shape, tokens)))


def _measure_steps(recorder: Recorder, model: str, shape: ModelShape, workload: str, name: str, repeats: int) -> None:
    named = {"side": "ours", "model": model, "layers": shape.layers, "workload": workload, "variant": name}
    pairs, variant = WORKLOADS[workload].pairs * recorder.ranks, VARIANTS[name]
    warm_ups, repeats = (_WARM_UPS, repeats) if variant.shared else (1, 2)
    with recorder.measuring("step", **named) as row:
        row.values["bytes_before"], start = device.allocated(), device.clock()
        with open_trainer(recorder.precision, shape, workload, variant, _GRAPH_WARM_UPS + repeats) as trainer:
            row.values["setup_seconds"] = device.clock() - start
            trainer.score_reference()
            _time_steps(row, trainer, pairs, _GRAPH_WARM_UPS if _replays(trainer) else warm_ups, repeats)
            if name == "default":
                [seconds] = device.time_calls(trainer.score_reference, repeats=1, warm_ups=0)
                row.values["reference_pairs_per_second"] = DATA_STEPS * pairs / seconds


def first_step(precision: str, shape: ModelShape, workload: str) -> dict[str, float]:
    """Plain DPO on the peers' first step, to show that both sides compute the same thing."""
    with open_trainer(precision, shape, workload, VARIANTS["dpo"], steps=1, data_steps=1) as trainer:
        trainer.score_reference()
        [figures] = map(trainer.step, trainer.steps())
    return {key: figures[key] for key in ("logps/chosen", "logps/rejected", "grad_norm")}


def our_steps(
    recorder: Recorder,
    model: str,
    runs: Sequence[tuple[str, str]],
    repeats: int,
    compared: Sequence[str] = (),
    depths: Sequence[int | None] = (None,),
) -> None:
    """`runs` are (workload, variant); `compared` are the workloads that a peer runs too."""
    with ranks.process_group():
        for shape in [model_shape(model, layers) for layers in depths]:
            for workload in compared:
                named = {"side": "ours", "model": model, "layers": shape.layers, "workload": workload}
                with recorder.measuring("first_step", **named) as row:
                    row.values = first_step(recorder.precision, shape, workload)
            for workload, variant in runs:
                _measure_steps(recorder, model, shape, workload, variant, repeats)


def pretend_ranks(count: int) -> None:
    """Be the first of `count` ranks, in a process group that sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)


def skip_reference(trainer: Trainer) -> None:
    """Where only memory and time matter. Pretended ranks could not score their part of it."""
    trainer.reference = {each: [np.zeros(len(ids)) for ids, _ in each.answers] for each in trainer.examples}


def one_rank_of_many(recorder: Recorder, model: str, workload: str, count: int, variant: str = "sharded") -> None:
    """Its memory is real, and its time lacks all communication."""
    pretend_ranks(count)
    shape = model_shape(model)
    named = {"model": model, "layers": shape.layers, "workload": workload, "variant": variant, "of": count}
    with (
        ranks.process_group(),
        recorder.measuring("rank", **named) as row,
        open_trainer(recorder.precision, shape, workload, VARIANTS[variant], _GRAPH_WARM_UPS + 8) as trainer,
    ):
        skip_reference(trainer)
        warm_ups, repeats = (_GRAPH_WARM_UPS, 8) if _replays(trainer) else (1, 2)
        _time_steps(row, trainer, WORKLOADS[workload].pairs * count, warm_ups, repeats)
