"""Memory and time of a job on one cluster, from the trainer's own micro-batches of a sample of its examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.steps import Examples, distribute, pairwise_tokens, step_count, tree_size
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.models.memory import SAMPLING_SHARE, USABLE_SHARE, MemoryModel
from pvminer_fast.planning.hardware import GIB, Cluster
from pvminer_fast.planning.inputs import Job
from pvminer_fast.planning.samples import sampling_passes
from pvminer_fast.planning.speed import Load, Speed
from pvminer_fast.planning.traffic import step_traffic
from pvminer_fast.planning.work import Work

RUNTIME_GIB = 1.5  # assumed: what CUDA and NCCL take for themselves
_SAMPLED, _MOST_SAMPLED = 32, 128  # examples; a larger share of a step is scaled up from this many
_DRAWS = 200


@dataclass(frozen=True)
class Estimate:
    """Memory, tokens and traffic are one GPU's. If the job does not fit, only the memory means anything."""

    gpus: int
    nodes: int
    fits: bool
    peak_memory_gib: float
    usable_memory_gib: float
    memory_gib: dict[str, float]
    sharded: bool
    examples_per_step: int
    micro_batches: float
    recomputed_layers: int
    tokens_per_step: float
    instruction_share: float
    token_saving: float
    traffic_gb_per_step: float
    communication_share: float
    step_seconds: float
    steps: int
    pairs_per_second: float
    hours: float
    gpu_hours: float


def _work(group: Examples, objective: ObjectiveConfig) -> Work:
    return Work.of_tree(build_micro_batch(group, objective).edges)


@lru_cache(maxsize=8)
def _sizes(job: Job) -> np.ndarray:
    return np.array([tree_size(example) for example in job.examples])


@lru_cache(maxsize=256)
def _sample(job: Job, size: int, budget: int) -> tuple[Examples, list[Work], int]:
    """A few of one rank's steps of `size` examples: those examples, each micro-batch's work, and how many steps."""
    steps, shortest_first = max(1, _SAMPLED // size), np.argsort(_sizes(job), kind="stable")
    evenly = (np.random.default_rng(job.config.seed).permutation(steps * size) + 0.5) / (steps * size)
    drawn = [job.examples[index] for index in shortest_first[(evenly * len(job.examples)).astype(int)]]
    groups = [group for at in range(0, len(drawn), size) for [group] in distribute(drawn[at : at + size], 1, budget)]
    return drawn, [_work(group, job.config.objective) for group in groups], steps


@lru_cache(maxsize=256)
def _heavy(job: Job, size: int, budget: int) -> list[Work]:
    """The largest micro-batch of the longest of many random steps, and the longest example alone."""
    sizes, random = _sizes(job), np.random.default_rng(job.config.seed)
    longest = max(
        (random.choice(len(sizes), size, replace=False) for _ in range(_DRAWS)), key=lambda at: sizes[at].sum()
    )
    [group], *_ = distribute([job.examples[index] for index in longest.tolist()], 1, budget)
    return [_work(examples, job.config.objective) for examples in (group, [job.examples[int(sizes.argmax())]])]


def _pairs(examples: Examples) -> int:
    """In SFT an example counts as one, and so does a sample."""
    return sum(len(example.advantages) or max(1, len(example.answers) - 1) for example in examples)


def _worst(model: MemoryModel, job: Job, free: float, batches: Sequence[Work]) -> tuple[float, int]:
    """The highest peak among the micro-batches, and the layers that it recomputes."""
    peaks = []
    for batch in batches:
        recomputed = model.recomputed_layers(free, int(batch.tokens), job.config.training.recompute)
        peaks.append((model.peak(batch.tokens, recomputed, batch.rows), recomputed))
    return max(peaks)


def memory_model(job: Job, gpus: int) -> MemoryModel:
    """Before the weights are placed."""
    training = job.config.training
    width = 4 if training.precision == "fp32" else 2
    return MemoryModel(job.shape, job.lora_rank, gpus, width, fused=training.kernels != "torch")


def estimate(job: Job, cluster: Cluster, speed: Speed) -> Estimate:
    training = job.with_step(job.examples_per_step(cluster.gpus)).config.training
    free = (cluster.gpu.memory_gib - RUNTIME_GIB) * GIB
    model = memory_model(job, cluster.gpus).placed(job.config, free)
    sampled = job.config.objective.uses_samples
    free *= 1 - SAMPLING_SHARE * sampled
    instruction = max(len(example.instruction) for example in job.examples)
    budget = training.tokens_per_micro_batch
    budget = model.token_budget(free, instruction, training.recompute) if budget == "auto" else budget

    # A step lasts as long as its busiest rank's part.
    per_step = min(training.examples_per_step, job.example_count)
    own = math.ceil(per_step / cluster.gpus)
    size = min(own, _MOST_SAMPLED, len(job.examples))
    drawn, batches, sampled_steps = _sample(job, size, budget)
    total, parts = sum(batches, Work()), sampled_steps * size / own
    recomputed = sum(b.tokens * model.recomputed_layers(free, int(b.tokens), training.recompute) for b in batches)
    load = Load(model, total / parts, len(batches) / parts, recomputed / total.tokens)

    time, steps = speed.step(load, cluster), step_count(job.example_count, training)
    if sampled:
        time = time._replace(compute=time.compute + speed.sampling(load, cluster, sampling_passes(drawn)))
    scored_steps = min(steps, job.example_count / per_step) * job.config.objective.uses_reference
    hours = (steps * time.total + scored_steps * speed.reference(load, cluster).total) / 3600
    peak, recomputed_at_peak = _worst(model, job, free, batches + _heavy(job, size, budget))
    memory = {"weights": model.weights(), "optimizer": model.optimizer()}
    traffic = step_traffic(model, load.micro_batches)
    return Estimate(
        gpus=cluster.gpus,
        nodes=cluster.nodes,
        fits=peak <= USABLE_SHARE * free and not (sampled and model.shard_weights),
        peak_memory_gib=peak / GIB,
        usable_memory_gib=USABLE_SHARE * free / GIB,
        memory_gib={name: part / GIB for name, part in (memory | {"activations": peak - sum(memory.values())}).items()},
        sharded=model.shard_weights,
        examples_per_step=training.examples_per_step,
        micro_batches=load.micro_batches,
        recomputed_layers=recomputed_at_peak,
        tokens_per_step=load.work.tokens,
        instruction_share=min(1, instruction * len(batches) / total.tokens),
        token_saving=pairwise_tokens(drawn) / total.tokens,
        traffic_gb_per_step=(traffic.gathered + traffic.reduced) / 1e9,
        communication_share=time.communication / time.total,
        step_seconds=time.total,
        steps=steps,
        pairs_per_second=per_step * _pairs(drawn) / len(drawn) / time.total,
        hours=hours,
        gpu_hours=hours * cluster.gpus,
    )
