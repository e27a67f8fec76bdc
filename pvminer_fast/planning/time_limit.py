"""How long the SLURM script asks for, and how early it must hear that the time is up."""

import math
from dataclasses import replace
from pathlib import Path

from pvminer_fast.annotations.examples import holds_pairs
from pvminer_fast.annotations.tables import read_rows, resolve
from pvminer_fast.config import ObjectiveConfig
from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.planning.estimate import estimate
from pvminer_fast.planning.host_memory import CHECKPOINT_BYTES
from pvminer_fast.planning.inputs import Job
from pvminer_fast.planning.plan import Plan
from pvminer_fast.planning.speed import Speed

_START_MINUTES, _MOST_MINUTES = 30, 24 * 60  # a longer job requeues itself
_MARGIN = 1.5
_DISK_RATE = 0.5e9  # assumed: bytes a second between one node and the shared disk
_LOAD_SECONDS, _WARNING_SECONDS = 60, 300
_AUTO_BATCH = 64  # assumed: the answers that `predict.batch_size: auto` has under way


def warning_seconds(plan: Plan, model: MemoryModel) -> int:
    """Enough to end the step and write a checkpoint. A LoRA checkpoint is one file, which one rank writes."""
    writing = CHECKPOINT_BYTES * model.trainable / (_DISK_RATE * (1 if model.lora_rank else plan.asked.nodes))
    return min(_WARNING_SECONDS + math.ceil(plan.asked.step_seconds + writing), _MOST_MINUTES * 60 // 4)


def limit_minutes(plan: Plan, model: MemoryModel) -> int:
    """Data that is not there yet may be annotated messages, so it is given the time of the whole method."""
    job, hours = plan.job.with_step(plan.asked.examples_per_step), plan.asked.hours
    data = job.config.data.train
    if not (resolve(data).is_file() and holds_pairs(next(read_rows(data)))):
        sft = estimate(_sft_job(job), plan.cluster, plan.calibration.speed).hours
        hours = sft + hours * (job.config.objective.name != "sft") + _prediction_seconds(job, plan, model) / 3600
    minutes = _START_MINUTES + _MARGIN * 60 * hours + warning_seconds(plan, model) / 60
    return min(math.ceil(minutes), _MOST_MINUTES)


def _sft_job(job: Job) -> Job:
    config = job.config.model_copy(
        update={"objective": ObjectiveConfig(name="sft"), "training": job.config.sft_training}
    )
    return replace(
        job, config=config, examples=[replace(one, answers=one.answers[:1], advantages=()) for one in job.examples]
    )


def _prediction_seconds(job: Job, plan: Plan, model: MemoryModel) -> float:
    """As if each batch ran to the most tokens. A token takes one reading of the weights, or the host's launches."""
    config, weights = job.config, model.width * job.shape.parameters
    token = max(Speed().memory * weights / (plan.cluster.gpu.bandwidth_gbs * 1e9), Speed().host * job.shape.layers)

    def seconds(path: Path | None, share: float, samples: int = 1) -> float:
        messages = sum(1 for _ in read_rows(path)) if path and resolve(path).is_file() else share * job.example_count
        size = config.predict.batch_size
        batches = math.ceil(messages * samples / (_AUTO_BATCH if size == "auto" else size))
        return batches * config.predict.max_new_tokens * token

    splits = (config.data.validation, config.split.validation), (config.data.test, config.split.test)
    validation, test = (seconds(*split) for split in splits)
    stages = [config.sft_training, *[config.training] * (config.objective.name != "sft")]
    decoding = sum((stage.saved_adapters if config.lora else 1) * validation + test for stage in stages)
    decoding += sum(seconds(*split, config.predict.samples or 0) for split in splits)  # the vote
    loads = len(stages) if config.lora else 2 * len(stages) - 1  # a whole SFT model is loaded again for the test
    return decoding + loads * (_LOAD_SECONDS + weights / _DISK_RATE)
