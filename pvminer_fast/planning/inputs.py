"""The job that is planned: a model's shape, a config, and the user's examples or a workload in their place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pvminer_fast.annotations.examples import read_examples
from pvminer_fast.annotations.sources import Split
from pvminer_fast.annotations.tables import resolve
from pvminer_fast.batching.steps import Examples
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.config import Config, load_config
from pvminer_fast.costs.hardware import look_up
from pvminer_fast.errors import UserError
from pvminer_fast.models.named import HUB_NAMES, NAMED_MODELS
from pvminer_fast.models.peft_files import rank_and_alpha
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.models.source import ModelSource, is_nf4, read_json
from pvminer_fast.models.support import check_nf4, check_settings, check_supported
from pvminer_fast.planning.samples import with_samples
from pvminer_fast.planning.workloads import WORKLOADS, make_examples

SAMPLE = 512  # examples that stand for a workload, unless a step has more
MOST_GPUS = 64
_DEFAULTS = Path(__file__).with_name("defaults.yaml")
_NAMES = {hub_name.lower(): name for name, hub_name in HUB_NAMES.items()} | {name: name for name in NAMED_MODELS}


@dataclass(frozen=True, eq=False)
class Job:
    config: Config
    shape: ModelShape
    lora_rank: int | None
    examples: Examples
    example_count: int  # `examples` may be a sample of these
    data: str  # where they come from, in words
    whole_method: bool  # whether `run` can start from that data, as from annotated messages
    nf4: bool
    examples_per_gpu: int | None = None  # if given, the step grows with the GPUs

    def examples_per_step(self, gpus: int) -> int:
        return self.examples_per_gpu * gpus if self.examples_per_gpu else self.config.training.examples_per_step

    def with_step(self, examples: int) -> "Job":
        training = self.config.training.model_copy(update={"examples_per_step": examples})
        return replace(self, config=self.config.model_copy(update={"training": training}), examples_per_gpu=None)


def find_model(name: str, base: str | None) -> tuple[str, ModelShape, dict[str, Any] | None, bool]:
    """Its name in a config, its shape, its options if it is an adapter, and whether it is in NF4.

    The named ones need no files."""
    path = Path(name).expanduser()
    if path.is_file():
        return (
            str(path.parent),
            check_settings(settings := read_json(path)),
            None,
            is_nf4(settings.get("quantization_config") or {}),
        )
    if not path.is_dir() and (name.lower() in _NAMES or "/" not in name):
        known = _NAMES.get(name.lower(), name)
        shape = look_up(NAMED_MODELS, known, "--model (or give a model's folder, config.json or hub name)")
        return HUB_NAMES[known], shape, None, False
    source = ModelSource.resolve(name, base)
    return name, check_supported(source), source.adapter_config, source.in_nf4


def describe_job(
    model: str | None,
    config_file: str | None = None,
    overrides: Sequence[str] = (),
    workload: str | None = None,
    example_count: int = 1100,
    examples_per_gpu: int | None = None,
) -> Job:
    """Without a config, the defaults stand for one; without a config or with `workload`, generated data does."""
    if config_file:
        config = load_config(config_file, overrides)
    elif model:
        generated = look_up(WORKLOADS, workload := workload or "pv-miner", "--workload")
        config = load_config(_DEFAULTS, [f"objective.name={generated.objective}", *overrides])
        if "examples_per_step" not in config.training.model_fields_set:
            examples_per_gpu = examples_per_gpu or generated.examples
    else:
        raise UserError(f"Give --model, such as {next(iter(NAMED_MODELS))}, or --config.")
    name, shape, adapter_config, nf4 = find_model(model or config.model, config.base_model)
    config = config.model_copy(update={"model": name})
    if nf4:
        config.check_nf4()
    rank, _ = rank_and_alpha(config.lora, adapter_config) or (None, None)
    if workload:
        generated, step = look_up(WORKLOADS, workload, "--workload"), config.training.examples_per_step
        count = min(example_count, max(SAMPLE, MOST_GPUS * examples_per_gpu if examples_per_gpu else step))
        examples, whole_method = make_examples(generated, shape.vocabulary, count), generated.triples
        data = f"the `{workload}` workload"
    else:
        examples, data = _read_examples(config), config.data.named("train")
        example_count, whole_method = len(examples), True
    if all(resolve(path).exists() for path in config.data.files("train")):
        whole_method = not Split(config.data, "train").holds_pairs
    if config.objective.uses_samples:
        examples = [with_samples(example, config.objective.samples) for example in examples]
    if config.quantize:
        check_nf4(shape)
    return Job(
        config, shape, rank, examples, example_count, data, whole_method, nf4 or bool(config.quantize), examples_per_gpu
    )


def _read_examples(config: Config) -> list[TokenizedExample]:
    from pvminer_fast.batching.dataset import prepare_examples, training_tokenizer

    file = read_examples(None, config)
    return prepare_examples(file, config, training_tokenizer(config, file), config.data.named("train"))
