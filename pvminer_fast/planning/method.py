"""The hours of everything that `run` does: both training stages, and its predictions."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.costs.hardware import GIB, Cluster
from pvminer_fast.costs.speed import Load, Speed
from pvminer_fast.costs.work import Work
from pvminer_fast.models.memory import USABLE_SHARE
from pvminer_fast.planning.estimate import RUNTIME_GIB, Estimate, estimate, memory_model
from pvminer_fast.planning.inputs import Job
from pvminer_fast.planning.samples import sampling_passes

DISK_RATE = 0.5e9  # assumed: bytes a second between one node and the shared disk
_LOAD_SECONDS = 60
_AUTO_BATCH = 512  # the answers that `predict.batch_size: auto` has under way on a GPU


@dataclass(frozen=True)
class Method:
    sft_hours: float
    second_stage_hours: float
    prediction_hours: float
    loading_hours: float  # of the base, for prediction
    prediction_gpus: int  # that one copy of the model takes
    fits: bool

    @property
    def hours(self) -> float:
        return self.sft_hours + self.second_stage_hours + self.prediction_hours + self.loading_hours


def plan_method(job: Job, cluster: Cluster, speed: Speed, second: Estimate) -> Method:
    """`second` is the estimate of the config's own objective. Prediction uses the first node."""
    job = job.with_step(second.examples_per_step)
    config, sft = job.config, estimate(_sft_job(job), cluster, speed)
    weights = memory_model(job, 1).weights()
    needed = math.ceil(weights / (USABLE_SHARE * (cluster.gpu.memory_gib - RUNTIME_GIB) * GIB))
    on_node = cluster.gpus // cluster.nodes
    copies = on_node if needed == 1 else 1

    def seconds(split: str, samples: int = 1) -> float:
        messages = config.split.shares[split] * job.example_count
        if any(resolve(path).is_file() for path in config.data.files(split)):
            messages = sum(1 for rows in Split(config.data, split).files for _ in rows)
        return _decoding_seconds(job, cluster, speed, math.ceil(messages / copies), samples)

    splits, runs = ("validation", "test"), config.split.folds or 1
    validation, test = map(seconds, splits)
    stages = [config.sft_training, *[config.training] * (config.objective.name != "sft")]
    decoding = runs * sum((stage.saved_adapters if config.lora else 1) * validation + test for stage in stages)
    if config.predict.samples:
        decoding += sum(seconds(split, config.predict.samples) for split in splits)
    loads = len(stages) if config.lora else 2 * len(stages) - 1  # a whole SFT model is loaded again for the test
    return Method(
        sft_hours=runs * sft.hours,
        second_stage_hours=runs * second.hours * (len(stages) > 1),
        prediction_hours=decoding / 3600,
        loading_hours=runs * loads * (_LOAD_SECONDS + weights / DISK_RATE) / 3600,
        prediction_gpus=needed,
        fits=sft.fits and second.fits and needed <= on_node,
    )


def _sft_job(job: Job) -> Job:
    config = job.config.model_copy(
        update={"objective": ObjectiveConfig(name="sft"), "training": job.config.sft_training}
    )
    return replace(
        job, config=config, examples=[replace(one, answers=one.answers[:1], advantages=()) for one in job.examples]
    )


def _decoding_seconds(job: Job, cluster: Cluster, speed: Speed, messages: int, samples: int) -> float:
    """Assumed: answers are as long as the gold ones, and a message's samples agree for half of that."""
    examples, size = job.examples, job.config.predict.batch_size
    written = messages * (samples + 1) / 2 * fmean(len(one.answers[0].ids) for one in examples)
    tokens = (
        written + messages * fmean(len(one.rest) for one in examples) + max(len(one.instruction) for one in examples)
    )
    work = Work(tokens, tokens * fmean(one.prompt_length for one in examples), written)
    batches = math.ceil(messages * samples / (_AUTO_BATCH if size == "auto" else size))
    return speed.sampling(Load(memory_model(job, 1), work, 1, 0), cluster, batches * sampling_passes(examples))
