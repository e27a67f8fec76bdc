"""A ready config and a SLURM script for a plan."""

import math
import shlex
from pathlib import Path

import jinja2
import yaml

from pvminer_fast.errors import UserError
from pvminer_fast.files.guards import write_new
from pvminer_fast.planning.hardware import GIB
from pvminer_fast.planning.plan import Plan

CONFIG, SCRIPT = "config.yaml", "job.sbatch"
_START_MINUTES, _MOST_MINUTES = 30, 24 * 60  # a longer job requeues itself
_HOST_GIB_PER_GPU = 16


def _host_memory_gib(plan: Plan, gpus_per_node: int) -> int:
    """Of one node: each rank's process, a copy of the weights while they load, and whatever is offloaded."""
    job = plan.job
    trainable = job.shape.lora_parameters(job.lora_rank) if job.lora_rank else job.shape.parameters
    offloaded = 16 * trainable / plan.cluster.nodes * (job.config.training.offload != "none")
    return math.ceil(_HOST_GIB_PER_GPU * gpus_per_node + (2 * job.shape.parameters + offloaded) / GIB)


def write_job_files(plan: Plan, folder: Path) -> None:
    asked = plan.asked
    if not asked.fits:
        remedy = f"--gpus {plan.smallest.gpus}" if plan.smallest else "another set-up"
        raise UserError(f"The job does not fit, so nothing was written to {folder}. Try {remedy}.")
    gpus_per_node = asked.gpus // asked.nodes
    template = jinja2.Template(
        Path(__file__).with_name(f"{SCRIPT}.jinja").read_text(encoding="utf-8"), keep_trailing_newline=True
    )
    values = plan.job.with_step(asked.examples_per_step).config.model_dump(mode="json", exclude_unset=True)
    texts = {
        folder / CONFIG: yaml.safe_dump({"version": plan.job.config.version} | values, sort_keys=False),
        folder / SCRIPT: template.render(
            nodes=asked.nodes,
            gpus_per_node=gpus_per_node,
            memory_gib=_host_memory_gib(plan, gpus_per_node),
            minutes=min(_START_MINUTES + math.ceil(90 * asked.hours), _MOST_MINUTES),
            config=shlex.quote(str(folder / CONFIG)),
        ),
    }
    write_new({path: text.encode() for path, text in texts.items()}, "Remove it, or give --output another folder.")
