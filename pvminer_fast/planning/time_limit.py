"""How long the SLURM script asks for, and how early it must hear that the time is up."""

import math

from pvminer_fast.models.memory import MemoryModel
from pvminer_fast.planning.host_memory import CHECKPOINT_BYTES
from pvminer_fast.planning.method import DISK_RATE
from pvminer_fast.planning.plan import Plan

_START_MINUTES, _MOST_MINUTES = 30, 24 * 60  # a longer job requeues itself
_MARGIN = 1.5
_WARNING_SECONDS = 300


def warning_seconds(plan: Plan, model: MemoryModel) -> int:
    """Enough to end the step and write a checkpoint. A LoRA checkpoint is one file, which one rank writes."""
    writing = CHECKPOINT_BYTES * model.trainable / (DISK_RATE * (1 if model.lora_rank else plan.asked.nodes))
    return min(_WARNING_SECONDS + math.ceil(plan.asked.step_seconds + writing), _MOST_MINUTES * 60 // 4)


def limit_minutes(plan: Plan, model: MemoryModel) -> int:
    hours = plan.method.hours if plan.method else plan.asked.hours
    minutes = _START_MINUTES + _MARGIN * 60 * hours + warning_seconds(plan, model) / 60
    return min(math.ceil(minutes), _MOST_MINUTES)
