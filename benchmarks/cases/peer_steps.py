"""Whole steps of TRL's DPOTrainer, at the fastest settings that a short search finds."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import peft
import torch
import trl
from accelerate.utils import gather_object
from datasets import Dataset
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback
from trl.trainer.dpo_trainer import DataCollatorForPreference

from benchmarks.cases import models
from benchmarks.cases.setups import DATA_STEPS, WORKLOADS, model_shape
from benchmarks.cases.words import word_tokenizer
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.batching.tokens import TokenizedExample
from pvminer_fast.costs.work import pairwise_work
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.planning.results import Result
from pvminer_fast.planning.workloads import Workload, make_examples

Pair = dict[str, Any]
# Each kernel with the multiple that it pads to: cuDNN builds a graph for every length, so TRL gives it 128.
_ATTENTION = {"flash": (SDPBackend.FLASH_ATTENTION, 8), "cudnn": (SDPBackend.CUDNN_ATTENTION, 128)}
_REFERENCES = ("ref_chosen_logps", "ref_rejected_logps")
_FEWEST_TOKENS = 3000 if device.ON_GPU else 0  # a smaller micro-batch leaves a GPU waiting for Python


@dataclass(frozen=True)
class Setting:
    micro_batch: int
    attention: str = "flash"
    recompute: bool = False


class _Collator(DataCollatorForPreference):
    def torch_call(self, examples: list[Pair]) -> dict[str, Any]:
        """Causal attention never sees padding on the right, and without a mask PyTorch takes its fastest kernels."""
        batch = super().torch_call(examples)
        return batch | {"attention_mask": torch.ones_like(batch["attention_mask"])}


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = device.clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(device.clock() - self.start)


class _TokenizedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset


def _length(pair: Pair) -> int:
    return len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))


def pairs_by_length(examples: Sequence[TokenizedExample]) -> list[Pair]:
    """One step's pairs, longest first, so that micro-batches hold little padding."""
    pairs = [
        {
            "prompt_ids": [*example.instruction.tolist(), *example.rest.tolist()],
            "chosen_ids": example.answers[0].ids.tolist(),
            "rejected_ids": rejected.ids.tolist(),
        }
        for example in examples
        for rejected in example.answers[1:]
    ]
    return sorted(pairs, key=_length, reverse=True)


def _padded_tokens(pairs: Sequence[Pair], setting: Setting) -> int:
    multiple = _ATTENTION[setting.attention][1]
    return sum(2 * setting.micro_batch * -(-_length(p) // multiple) * multiple for p in pairs[:: setting.micro_batch])


def training_arguments(folder: str, micro_batch: int, accumulation: int, steps: int) -> dict[str, Any]:
    """What all of TRL's trainers are given."""
    return {
        "output_dir": folder,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
        "max_steps": steps,
        "learning_rate": models.LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "use_cpu": not device.ON_GPU,
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


class Peer:
    """A PEFT model and the DPOTrainers that are built around it in turn."""

    def __init__(self, model: Any, shape: ModelShape, autocast: bool, folder: str) -> None:
        self.model, self.shape, self.autocast, self.folder = model, shape, autocast, folder
        self.adapter = models.seeded_adapter(shape)
        self.tokenizer = word_tokenizer()

    def trainer(self, pairs: list[Pair], micro_batch: int = 1, accumulation: int = 1, steps: int = 1) -> Any:
        peft.set_peft_model_state_dict(self.model, self.adapter)
        arguments = trl.DPOConfig(
            **training_arguments(self.folder, micro_batch, accumulation, steps),
            train_sampling_strategy="sequential",
            max_length=None,
            beta=models.DPO_BETA,
            bf16=self.autocast,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # without a launcher, transformers would take every GPU it sees
        trainer = _TokenizedDPOTrainer(
            model=self.model, args=arguments, train_dataset=Dataset.from_list(pairs), processing_class=self.tokenizer
        )
        # `precompute_ref_log_probs=True` would first hash every weight on the CPU, for a minute at 8B. The same pass
        # is `_with_reference`, and then the copy of the adapter that TRL keeps as its reference is not needed.
        trainer.precompute_ref_logps = True
        self.model.delete_adapter("ref")
        return trainer

    @contextmanager
    def using(self, trainer: Any, setting: Setting) -> Iterator[None]:
        backend, multiple = _ATTENTION[setting.attention]
        trainer.data_collator = _Collator(pad_token_id=self.tokenizer.pad_token_id, pad_to_multiple_of=multiple)
        if setting.recompute:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model.train()
        try:
            with sdpa_kernel([backend, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
                yield
        finally:
            self.model.zero_grad()
            if setting.recompute:
                self.model.gradient_checkpointing_disable()

    def _time_micro_batch(self, trainer: Any, pairs: list[Pair]) -> float:
        references = dict.fromkeys(_REFERENCES, 0.0)
        batch = trainer._prepare_inputs(trainer.data_collator([pair | references for pair in pairs]))

        def call() -> None:
            with trainer.accelerator.autocast():
                loss = trainer.compute_loss(self.model, batch)
            loss.backward()

        seconds = device.time_calls(call, repeats=1, warm_ups=1)
        return float(trainer.accelerator.gather(torch.tensor(seconds, device=device.DEVICE)).max())  # the slowest rank

    def probe(self, trainer: Any, pairs: list[Pair], setting: Setting) -> float:
        """A step's seconds, as judged from a few of its micro-batches; infinite if the longest does not fit.

        The longest alone would mislead: a short micro-batch can take as long, because the GPU waits for Python.
        """
        batches = [pairs[at : at + setting.micro_batch] for at in range(0, len(pairs), setting.micro_batch)]
        sizes = [_padded_tokens(batch, setting) for batch in batches]
        timed = [0, len(sizes) // 2, -1] if sizes[0] > 1.25 * sizes[-1] else [0]
        with self.using(trainer, setting):
            try:
                seconds = {sizes[index]: self._time_micro_batch(trainer, batches[index]) for index in timed}
            except torch.OutOfMemoryError:
                return float("inf")
        known = np.array([(0, 0), *sorted(seconds.items())])
        return float(np.interp(sizes, known[:, 0], known[:, 1]).sum())

    def search(self, pairs: list[Pair], per_rank: int) -> dict[Setting, float]:
        """Pick the attention kernel, then double the micro-batch for as long as that is faster."""
        trainer = self.trainer(pairs)
        divisors = [size for size in range(1, per_rank + 1) if per_rank % size == 0]
        first = next((size for size in divisors if 2 * size * _length(pairs[0]) >= _FEWEST_TOKENS), per_rank)
        tried: dict[Setting, float] = {}
        for recompute in (False, True):
            for attention in _ATTENTION if device.ON_GPU else ["flash"]:
                setting = Setting(first, attention, recompute)
                tried[setting] = self.probe(trainer, pairs, setting)
            if min(tried.values()) < float("inf"):
                break
        best = min(tried, key=tried.__getitem__)
        for size in divisors:
            if size >= 2 * best.micro_batch:
                setting = replace(best, micro_batch=size)
                tried[setting] = self.probe(trainer, pairs, setting)
                if tried[setting] >= tried[best]:
                    break
                best = setting
        return tried

    def _with_reference(self, trainer: Any, pairs: list[Pair], size: int) -> list[Pair]:
        """TRL's reference pass, shared among the ranks, with the model as it stands for the reference."""
        accelerator, trainer.ref_model = trainer.accelerator, self.model
        scored: list[tuple[int, list[float]]] = []
        for start in range(0, len(pairs), size)[accelerator.process_index :: accelerator.num_processes]:
            batch = trainer._prepare_inputs(trainer.data_collator(pairs[start : start + size]))
            logps = torch.stack(trainer.compute_ref_log_probs(self.model, batch), dim=1).tolist()
            scored += enumerate(logps, start)
        trainer.ref_model = None
        return [pairs[at] | dict(zip(_REFERENCES, both, strict=True)) for at, both in sorted(gather_object(scored))]

    def train(self, row: Result, steps: list[list[Pair]], per_rank: int, setting: Setting, repeats: int) -> None:
        """One epoch to warm up, whose first step is the one compared with ours, and then `repeats` timed steps."""
        pairs = [pair for step in steps for pair in step]
        trainer = self.trainer(pairs, setting.micro_batch, per_rank // setting.micro_batch, len(steps) + repeats)
        timer = StepTimer()
        trainer.add_callback(timer)
        with self.using(trainer, setting):
            device.release()
            device.reset_peak()
            start = device.clock()
            trainer.train_dataset = Dataset.from_list(self._with_reference(trainer, pairs, setting.micro_batch))
            row.values["reference_pairs_per_second"] = len(pairs) / (device.clock() - start)
            trainer.train()
        trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        trainer.accelerator.free_memory()
        row.seconds = timer.seconds[len(steps) :]
        first = trainer.state.log_history[0]
        row.values["first_step"] = {key: float(first[key]) for key in ("logps/chosen", "logps/rejected", "grad_norm")}


def _measure_steps(row: Result, peer: Peer, workload: Workload, ranks: int) -> None:
    # Under a long instruction every pair costs the same to within 2%, so one step of data is enough.
    count, size = 1 if workload.instruction else DATA_STEPS, workload.examples * ranks
    examples = make_examples(workload, peer.shape.vocabulary, count * size)
    steps = [pairs_by_length(examples[start : start + size]) for start in range(0, len(examples), size)]
    tried = peer.search(max(steps, key=lambda step: _length(step[0])), workload.pairs)
    best = min(tried, key=tried.__getitem__)
    row.values |= asdict(best)
    row.values["tried"] = [asdict(setting) | {"seconds": seconds} for setting, seconds in tried.items()]
    peer.train(row, steps, workload.pairs, best, repeats=4 if tried[best] < 1 else 2)
    work = pairwise_work(examples) / count
    row.values |= {
        "pairs": len(steps[0]),
        "work": asdict(work),
        "flops": work.flops(peer.shape, models.LORA_RANK),
        "peak_bytes": device.peak(),
        "matmul_rate": device.matmul_rate(row.settings["precision"]),
    }


def _measure_memory(row: Result, peer: Peer, recompute: bool) -> None:
    """Forward and backward on as many tokens as ours has in the `even` workload, without the optimizer's state."""
    pairs = pairs_by_length(make_examples(WORKLOADS["even"], peer.shape.vocabulary, 4))
    setting, trainer = Setting(len(pairs), recompute=recompute), peer.trainer(pairs)
    device.release()
    device.reset_peak()
    row.status = "ok" if peer.probe(trainer, pairs, setting) < float("inf") else "out_of_memory"
    row.values = {"tokens": _padded_tokens(pairs, setting), "peak_bytes": device.peak()}


def measure_peer(
    recorder: Recorder,
    side: str,
    load: Callable[[ModelShape, str], Peer],
    model: str,
    workloads: Sequence[str],
    depths: Sequence[int | None] = (None,),
    equal_memory: bool = False,
) -> None:
    for shape in [model_shape(model, layers) for layers in depths]:
        named = {"side": side, "model": model, "layers": shape.layers}
        with tempfile.TemporaryDirectory() as folder:
            peer = load(shape, folder)
            for name in workloads:
                with recorder.measuring("step", **named, workload=name, variant="default") as row:
                    _measure_steps(row, peer, WORKLOADS[name], recorder.ranks)
            for recompute in (False, True) if equal_memory else ():
                with recorder.measuring("memory", **named, recompute=recompute) as row:
                    _measure_memory(row, peer, recompute)
            del peer


def peft_model(shape: ModelShape, dtype: torch.dtype) -> Any:
    model = models.seeded_model(shape, dtype)
    if device.ON_GPU:  # what `use_liger_kernel=True` does when training starts, early enough for the search
        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    lora = peft.LoraConfig(r=models.LORA_RANK, lora_alpha=models.LORA_ALPHA, target_modules=models.TARGET_MODULES)
    # Adapters in the model's own precision need no casts: faster than PEFT's fp32 default, if less exact.
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False)


def trl_steps(recorder: Recorder, **arguments: Any) -> None:
    def load(shape: ModelShape, folder: str) -> Peer:
        return Peer(peft_model(shape, recorder.dtype), shape, False, folder)

    measure_peer(recorder, "trl", load, **arguments)
