"""What a step costs the host, in our loop and in the stock one. On a GPU this bounds a short step."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import deepspeed
import peft
import torch
from torch.profiler import profile

from benchmarks.cases import models
from benchmarks.cases.our_steps import VARIANTS, Variant, open_trainer
from benchmarks.cases.profiling import summarise
from benchmarks.cases.setups import WORKLOADS, model_shape
from benchmarks.harness.recorder import Recorder
from benchmarks.harness.waits import counting_waits
from pvminer_fast.config.schema import merge
from pvminer_fast.models.shapes import ModelShape
from pvminer_fast.training import ranks

OneStep = Callable[[], object]
_WARM_UPS, _REPEATS = 3, 9


@contextmanager
def stock_step(shape: ModelShape, workload: str, micro_batches: int) -> Iterator[OneStep]:
    """transformers and PEFT under ZeRO-3's defaults, with the plainest loss and no reference."""
    lora = peft.LoraConfig(r=models.LORA_RANK, lora_alpha=models.LORA_ALPHA, target_modules=models.TARGET_MODULES)
    model = peft.get_peft_model(models.seeded_model(shape, torch.float32), lora)
    adam = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**6},  # the default would allocate 2 GB
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)
    sizes = WORKLOADS[workload]
    ids = torch.randint(shape.vocabulary, (2 * sizes.pairs, sizes.message + sizes.answer))

    def step() -> float:
        for part in ids.chunk(micro_batches):
            loss = engine(input_ids=part, labels=part).loss
            engine.backward(loss)
            engine.step()
        return float(loss.detach())

    yield step
    engine.destroy()


@contextmanager
def our_step(variant: str, shape: ModelShape, workload: str, micro_batches: int) -> Iterator[OneStep]:
    cut = {"training": {"tokens_per_micro_batch": 1}} if micro_batches > 1 else {}
    with open_trainer("fp32", shape, workload, Variant(merge(VARIANTS[variant].config, cut)), 100, 1) as trainer:
        trainer.score_reference()
        step = trainer.prepare(trainer.examples)
        assert len(step.micro_batches) == micro_batches
        yield partial(trainer.step, step)


def waits_of(opened: AbstractContextManager[OneStep]) -> list[str]:
    """Of one step, after those in which ZeRO-3 learns the order of the layers."""
    with counting_waits() as waits, opened as step:
        for _ in range(_WARM_UPS):
            step()
        waits.clear()
        step()
        return list(waits)


def _process_seconds(step: OneStep) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def loop(recorder: Recorder, model: str, workload: str) -> None:
    torch.set_num_threads(1)  # an idle thread spins, which would count as the host's time
    sides: dict[str, Callable[..., AbstractContextManager[OneStep]]] = {
        "stock": stock_step,
        "sharded": partial(our_step, "sharded"),
        "ours": partial(our_step, "default"),
    }
    with ranks.process_group():
        for side, make in sides.items():
            for count in (1, WORKLOADS[workload].examples):
                opened = partial(make, model_shape(model), workload, count)
                named = {"side": side, "model": model, "workload": workload, "micro_batches": count}
                with recorder.measuring("loop", precision="fp32", **named) as row:
                    with opened() as step:
                        row.seconds = [_process_seconds(step) for _ in range(_WARM_UPS + _REPEATS)][_WARM_UPS:]
                        with profile() as profiler:
                            step()
                    calls = summarise(profiler.events())["operator_calls"]
                    row.values = {"operator_calls": calls, "waits": len(waits_of(opened()))}
