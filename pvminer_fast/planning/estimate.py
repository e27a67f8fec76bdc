"""Memory and time of a job on one cluster, from the trainer's own micro-batches of a sample of its examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from pvminer_fast.batching.edges import Edges
from pvminer_fast.batching.micro_batch import build_micro_batch
from pvminer_fast.batching.spread import Spread
from pvminer_fast.batching.steps import Examples, pairwise_tokens, step_count, tree_size
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.costs.arranging import Arranger
from pvminer_fast.costs.footprint import largest
from pvminer_fast.costs.hardware import GIB, Cluster
from pvminer_fast.costs.speed import Load, Speed
from pvminer_fast.costs.traffic import Exchange, step_traffic
from pvminer_fast.costs.work import Work
from pvminer_fast.models.memory import SAMPLING_SHARE, USABLE_SHARE, MemoryModel
from pvminer_fast.planning.inputs import Job
from pvminer_fast.planning.samples import sampling_passes

RUNTIME_GIB = 1.5  # assumed: what CUDA and NCCL take for themselves
_SAMPLED = 64  # examples, or one step if that is more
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
    gather_gpus: int  # that sharded weights are gathered from
    instruction_gpus: int  # that split the instruction; 0 where each micro-batch computes it again
    examples_per_step: int
    micro_batches: float
    recomputed_layers: int
    tokens_per_step: float
    instruction_share: float
    token_saving: float
    traffic_gb_per_step: float
    communication_share: float
    host_share: float
    bound: str  # the largest part of a step's time: `gpu`, `host` or `communication`
    step_seconds: float
    steps: int
    pairs_per_second: float
    hours: float
    gpu_hours: float


@lru_cache(maxsize=8)
def _sizes(job: Job) -> np.ndarray:
    return np.array([tree_size(example) for example in job.examples])


def _typical_steps(job: Job, size: int) -> list[Examples]:
    """A few steps, whose examples' lengths together are spread like those of all."""
    count = size * max(1, min(_SAMPLED, len(job.examples)) // size)
    evenly = (np.random.default_rng(job.config.seed).permutation(count) + 0.5) / count
    shortest_first = np.argsort(_sizes(job), kind="stable")
    drawn = [job.examples[index] for index in shortest_first[(evenly * len(job.examples)).astype(int)]]
    return [drawn[at : at + size] for at in range(0, count, size)]


def _heavy_step(job: Job, size: int) -> Examples:
    """The longest of many random steps that have the longest example."""
    sizes, random = _sizes(job), np.random.default_rng(job.config.seed)
    longest, others = np.split(np.argsort(-sizes, kind="stable"), [1])
    draws = (random.choice(others, size - 1, replace=False) for _ in range(_DRAWS))
    return [job.examples[index] for index in (*longest, *max(draws, key=lambda at: sizes[at].sum()))]


def _busiest(spread: Spread, objective: ObjectiveConfig) -> list[Edges]:
    """Each pass lasts as long as that of its busiest rank."""
    return [
        build_micro_batch(spread.groups[place][rank], objective, part=spread.part(place, rank)).edges
        for place, rank in enumerate(spread.loads.argmax(1).tolist())
    ]


def _load(arranger: Arranger, steps: Sequence[Sequence[Edges]], exchange: Exchange, parts: float) -> Load:
    """The mean of these steps, which are so many `parts` of a real one."""
    passes = [edges for step in steps for edges in step]
    total = sum(map(Work.of_tree, passes), Work())
    recomputed = sum(len(edges.nodes) * arranger.recomputed_in(edges) for edges in passes)
    return Load(
        arranger.model, total / parts, len(passes) / parts, recomputed / total.tokens, exchange, arranger.graphs
    )


def _pairs(examples: Examples) -> int:
    """In SFT an example counts as one, and so does a sample."""
    return sum(len(example.advantages) or max(1, len(example.answers) - 1) for example in examples)


def memory_model(job: Job, gpus: int) -> MemoryModel:
    """Before the weights are placed."""
    training = job.config.training
    width = 4 if training.precision == "fp32" else 2
    return MemoryModel(job.shape, job.lora_rank, gpus, width, fused=training.kernels != "torch", nf4=job.nf4)


def estimate(job: Job, cluster: Cluster, speed: Speed) -> Estimate:
    training, objective = job.with_step(job.examples_per_step(cluster.gpus)).config.training, job.config.objective
    free, per_node = (cluster.gpu.memory_gib - RUNTIME_GIB) * GIB, cluster.gpus // cluster.nodes
    model, sampled = memory_model(job, cluster.gpus).placed(job.config, free, per_node), objective.uses_samples
    free *= 1 - SAMPLING_SHARE * sampled
    arranger = Arranger(training, model, free, cluster.gpu, per_node)

    per_step = min(training.examples_per_step, job.example_count)
    size = min(per_step, len(job.examples))
    typical = _typical_steps(job, size)
    drawn, spreads = [example for step in typical for example in step], list(map(arranger, typical))
    passes, exchange = [_busiest(spread, objective) for spread in spreads], Exchange.of(spreads[0])
    load = _load(arranger, passes, exchange, len(drawn) / per_step)

    time, steps = speed.step(load, cluster), step_count(job.example_count, training)
    if sampled:
        time = time._replace(gpu=time.gpu + speed.sampling(load, cluster, sampling_passes(drawn)))
    scored_steps = min(steps, job.example_count / per_step) * job.config.objective.uses_reference
    hours = (steps * time.total + scored_steps * speed.reference(load, cluster).total) / 3600
    heaviest, recomputed_at_peak = largest(arranger, [*passes, _busiest(arranger(_heavy_step(job, size)), objective)])
    peak = heaviest.peak(model, recomputed_at_peak)
    memory = {"weights": model.weights(), "optimizer": model.optimizer()}
    sharing, instruction = spreads[0].sharing, max(len(example.instruction) for example in job.examples)
    instruction_tokens = instruction / sharing.team if sharing else instruction * load.passes
    return Estimate(
        gpus=cluster.gpus,
        nodes=cluster.nodes,
        fits=peak <= USABLE_SHARE * free and not (sampled and model.shard_weights),
        peak_memory_gib=peak / GIB,
        usable_memory_gib=USABLE_SHARE * free / GIB,
        memory_gib={name: part / GIB for name, part in (memory | {"activations": peak - sum(memory.values())}).items()},
        sharded=model.shard_weights,
        gather_gpus=(model.gather_ranks or cluster.gpus) if model.shard_weights else 0,
        instruction_gpus=sharing.team if sharing else 0,
        examples_per_step=training.examples_per_step,
        micro_batches=load.passes - fmean(spread.held for spread in spreads),
        recomputed_layers=recomputed_at_peak,
        tokens_per_step=load.work.tokens,
        instruction_share=min(1, instruction_tokens / load.work.tokens),
        token_saving=pairwise_tokens(drawn) * per_step / len(drawn) / (load.work.tokens * cluster.gpus),
        traffic_gb_per_step=step_traffic(model, load.passes, exchange).received / 1e9,
        communication_share=time.communication / time.total,
        host_share=time.host / time.total,
        bound=time.bound,
        step_seconds=time.total,
        steps=steps,
        pairs_per_second=per_step * _pairs(drawn) / len(drawn) / time.total,
        hours=hours,
        gpu_hours=hours * cluster.gpus,
    )
