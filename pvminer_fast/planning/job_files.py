"""A ready config and a SLURM script for a plan."""

import shlex
from pathlib import Path

import jinja2
import yaml

from pvminer_fast.errors import STOPPED_STATUS, UserError
from pvminer_fast.files.guards import write_new
from pvminer_fast.planning.estimate import memory_model
from pvminer_fast.planning.host_memory import host_memory_gib
from pvminer_fast.planning.plan import Plan
from pvminer_fast.planning.time_limit import limit_minutes, warning_seconds

CONFIG, SCRIPT = "config.yaml", "job.sbatch"


def write_job_files(plan: Plan, folder: Path) -> None:
    asked = plan.asked
    if not asked.fits:
        remedy = f"--gpus {plan.smallest.gpus}" if plan.smallest else "another set-up"
        raise UserError(f"The job does not fit, so nothing was written to {folder}. Try {remedy}.")
    gpus_per_node, model = asked.gpus // asked.nodes, memory_model(plan.job, asked.gpus)
    template = jinja2.Template(
        Path(__file__).with_name(f"{SCRIPT}.jinja").read_text(encoding="utf-8"), keep_trailing_newline=True
    )
    values = plan.job.with_step(asked.examples_per_step).config.model_dump(mode="json", exclude_unset=True)
    texts = {
        folder / CONFIG: yaml.safe_dump({"version": plan.job.config.version} | values, sort_keys=False),
        folder / SCRIPT: template.render(
            nodes=asked.nodes,
            gpus_per_node=gpus_per_node,
            memory_gib=host_memory_gib(model, plan.job.config, gpus_per_node),
            minutes=limit_minutes(plan, model),
            warning_seconds=warning_seconds(plan, model),
            stopped=STOPPED_STATUS,
            config=shlex.quote(str(folder / CONFIG)),
        ),
    }
    write_new({path: text.encode() for path, text in texts.items()}, "Remove it, or give --output another folder.")
