"""A training job from start to end: checks, reference pass, steps, checkpoints and the result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.prompt_record import PromptRecord
from pvminer_fast.batching.judge import Judge
from pvminer_fast.batching.spread import Spread
from pvminer_fast.batching.steps import Examples, step_examples, steps_per_epoch
from pvminer_fast.batching.tokens import ChatTokenizer
from pvminer_fast.config import Config
from pvminer_fast.costs.saving import token_saving
from pvminer_fast.errors import Stopped, UserError
from pvminer_fast.files.digests import remembered_digests
from pvminer_fast.files.memo import once
from pvminer_fast.files.stopwatch import Stopwatch
from pvminer_fast.models.adapter import AdapterLayout
from pvminer_fast.models.end_token import check_end_token
from pvminer_fast.models.identity import Identity
from pvminer_fast.models.precision import choose_dtype
from pvminer_fast.models.record import ModelRecord
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks
from pvminer_fast.training.checkpoints import load_checkpoint, save_checkpoint
from pvminer_fast.training.job_record import START_UP, needs_audit, tell_seconds
from pvminer_fast.training.job_setup import Setup
from pvminer_fast.training.metrics_log import MetricsLog
from pvminer_fast.training.model import load_model
from pvminer_fast.training.output_dir import OutputDir, run_identity
from pvminer_fast.training.reference import ReferenceCache
from pvminer_fast.training.reference_audit import audit_reference
from pvminer_fast.training.reward_trainer import RewardTrainer
from pvminer_fast.training.sampling import Sampler
from pvminer_fast.training.saving import save_output
from pvminer_fast.training.stopping import StopSignal, stop_signal
from pvminer_fast.training.trackers import Trackers
from pvminer_fast.training.trainer import Trainer

log = logging.getLogger(__name__)
_LESS_MEMORY = "`quantize=nf4` in a new `output_dir`, `training.offload=all`, or more GPUs"


def run_job(
    config: Config, tokenizer: ChatTokenizer, prompt: PromptRecord, examples: Examples, validation: Examples
) -> Path:
    output, source = OutputDir(config), tokenizer.source
    with stop_signal() as stop, ranks.process_group(), output.locked():
        if ranks.rank():
            logging.getLogger("pvminer_fast").setLevel(logging.ERROR)
        layout = AdapterLayout.resolve(
            ModelShape.from_config(source.config.to_dict()), config.lora, source.adapter_config
        )
        dtype = choose_dtype(config.training.precision, ranks.device(), config.training.kernels)
        precision = {2: "bf16", 4: "fp32"}[dtype.itemsize]
        adapter = layout.load(source.adapter) if layout and source.adapter else None
        identity = Identity.of(source, _digests_in_shares)
        fingerprint, in_nf4 = identity.logprobs, source.in_nf4
        record = ModelRecord(base=identity.base if layout else None, quantize="nf4" if in_nf4 else None, prompt=prompt)
        resolved = {"training.precision": precision, "lora": layout and f"rank {layout.rank}, alpha {layout.alpha:g}"}
        progress = ranks.on_first(
            lambda: output.claim(run_identity(config, examples, fingerprint, resolved), validation)
        )
        finished, shared = progress == output.result, config.training.reference_cache
        adapter_in_reference = adapter is not None and config.objective.uses_reference
        if finished and not (adapter_in_reference and ranks.on_first(lambda: needs_audit(output.path, bool(shared)))):
            return _already_trained(output)

        passed = source.adapter and source.record and source.record.base  # when we trained it on these weights
        if layout and not progress and not passed:
            key = "end token", identity.base, tokenizer.end_of_turn
            ranks.on_first(lambda: once(key, partial(check_end_token, tokenizer)))
        stop.check("while starting")
        setup = Setup.resolve(config, source.config, source.adapter_config, nf4=source.in_nf4)  # probes the kernels
        if setup.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()  # or `peak_memory_gib` might be an earlier stage's
        make_trainer = trainer_for(setup, tokenizer, examples, validation)
        with _out_of_memory("Loading the model", _LESS_MEMORY):
            trainer = make_trainer(load_model(source, setup), examples, validation, adapter)
        first = setup.arranger(next(step_examples(examples, config)))
        remedies = f"`training.tokens_per_micro_batch` below {first.at_once.max()}, `training.recompute=true`, "
        remedies += "`training.share_instruction=false`, " * first.held + _LESS_MEMORY
        with closing(trainer.engine), _out_of_memory("Training", remedies):
            _describe(trainer, precision, first)
            cache = ReferenceCache(shared or output.path / "reference", fingerprint, precision)
            if adapter_in_reference:
                audit_reference(trainer, cache, output.path)
            if finished:
                return _already_trained(output)
            with _timed(output.path) as watch:
                if config.objective.uses_reference:
                    with watch.part("reference pass"):
                        _score_reference(trainer, cache, stop)
                if progress:  # only now, as the reference is the model before any step
                    load_checkpoint(trainer, progress)
                    log.info("Resuming after step %d.", trainer.done)
                save = watch.part("saving")(partial(save_output, trainer, tokenizer, record))
                with watch.part("steps"):
                    _train(trainer, output, save, stop, watch)
                save(output.result)
        log.info("Saved %s", output.result)
    return output.result


def trainer_for(
    setup: Setup, tokenizer: ChatTokenizer, examples: Examples, validation: Examples
) -> Callable[..., Trainer]:
    """What the objective refuses, it refuses now, before the weights load."""
    if not setup.config.objective.uses_samples:
        return partial(Trainer, setup)
    judge = Judge(tokenizer, Codebook.load(setup.config.data.codebook), examples, validation)
    return partial(RewardTrainer, Sampler(setup, tokenizer, examples, validation), judge)


def _already_trained(output: OutputDir) -> Path:
    log.info("Already trained: %s", output.result)
    return output.result


def _digests_in_shares(paths: Sequence[Path]) -> list[str]:
    """Each rank reads some of the files."""
    return ranks.interleaved(remembered_digests(paths[ranks.rank() :: ranks.count()]))


@contextmanager
def _out_of_memory(what: str, remedies: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"{what} ran out of GPU memory. Run again with {remedies}.") from None


@contextmanager
def _timed(folder: Path) -> Iterator[Stopwatch]:
    watch = Stopwatch(START_UP)
    try:
        yield watch
    finally:
        if ranks.rank() == 0:
            with suppress(OSError):  # it must neither fail the job nor hide why that failed
                tell_seconds(folder, watch.read())


def _describe(trainer: Trainer, precision: str, first: Spread) -> None:
    setup = trainer.setup
    weights = "sharded" if setup.shards_weights else "whole on each rank" + ", in NF4" * setup.memory_model.nf4
    if setup.memory_model.gather_ranks:
        weights += f", and gathered within groups of {setup.memory_model.gather_ranks}"
    log.info("%d rank(s) on %s in %s; weights %s.", ranks.count(), setup.device.type, precision, weights)
    log.info("Kernels: %s.", setup.kernels.describe(setup.device))
    log.info(
        "%d examples, %d steps, up to %d tokens a micro-batch.", len(trainer.examples), trainer.total, first.budget
    )
    if first.sharing:
        log.info("The instruction is computed once a step, in %d slice(s).", first.sharing.team)
    if not trainer.config.objective.uses_samples:  # whose tokens are not known beforehand
        saving = token_saving(trainer.examples, trainer.config, setup.arranger)
        log.info("A step computes %.0f tokens in place of %.0f: %.1fx fewer.", *saving[::-1], saving.ratio)


def _bar(name: str, unit: str, total: int, done: int = 0) -> tqdm:
    return tqdm(desc=name, unit=unit, total=total, initial=done, disable=ranks.rank() > 0, mininterval=1)


def _score_reference(trainer: Trainer, cache: ReferenceCache, stop: StopSignal) -> None:
    with ExitStack() as stack:
        bar = None

        def report(scored: int, total: int) -> None:
            nonlocal bar
            bar = stack.enter_context(_bar("Reference", "example", total)) if bar is None else bar
            bar.update(scored - bar.n)
            stop.check("in the reference pass")

        trainer.score_reference(cache, report)


def _adapter_steps(trainer: Trainer) -> set[int]:
    """Evenly spaced steps before the last, whose adapters are kept so that validation data can choose among them."""
    count = trainer.config.training.saved_adapters if trainer.validation and trainer.setup.adapter else 1
    return {trainer.total * part // count for part in range(1, count)}


def _train(
    trainer: Trainer, output: OutputDir, save: Callable[[Path], None], stop: StopSignal, watch: Stopwatch
) -> None:
    training = trainer.config.training
    validate_every = training.validate_every or steps_per_epoch(len(trainer.examples), training)
    adapter_steps = _adapter_steps(trainer)
    with ExitStack() as stack:
        names = ["metrics", "validation"] if trainer.validation else ["metrics"]
        logs = {
            name: stack.enter_context(closing(MetricsLog(output.path, name, trainer.done)))
            for name in (names if ranks.rank() == 0 else [])
        }

        trackers = None

        def start_trackers() -> None:
            nonlocal trackers
            trackers = stack.enter_context(closing(Trackers(trainer.config)))

        if trainer.config.report_to:
            ranks.on_first(start_trackers)

        def record(name: str, figures: dict[str, float]) -> None:
            if name in logs:
                logs[name].write(figures)
            if trackers:
                trackers.write(figures, "validation/" * (name == "validation"))

        validate = watch.part("validation")(trainer.validate)
        if trainer.validation and trainer.done == 0:
            record("validation", validate())
        bar = stack.enter_context(_bar("Training", "step", trainer.total, trainer.done))
        for step in trainer.steps():
            figures = trainer.step(step)
            record("metrics", figures)
            bar.set_postfix(loss=f"{figures['loss']:.4f}", refresh=False)
            bar.update()
            last = trainer.done == trainer.total
            if trainer.validation and (last or trainer.done % validate_every == 0):
                record("validation", validate())
            if trainer.done in adapter_steps:
                save(output.adapters / f"step-{trainer.done:08d}")
            stopping = not last and stop.on_any_rank()
            if stopping or trainer.done % training.save_every == 0:
                with watch.part("saving"):
                    for own in logs.values():
                        own.flush()
                    save_checkpoint(trainer, output.checkpoints)
            if stopping:
                raise Stopped(f"after step {trainer.done}")
