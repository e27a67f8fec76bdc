"""Run on each rank: count the bytes that ZeRO-3's collectives bring in one real step, beside the prediction."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cases.our_steps import Variant, open_trainer
from benchmarks.cases.setups import MODELS
from pvminer_fast.costs.traffic import step_traffic
from pvminer_fast.training import ranks


class Received(TorchDispatchMode):
    gathered = reduced = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "_allgather_base_" in function.__name__:
            self.gathered += arguments[0].nbytes - arguments[1].nbytes
        elif "_reduce_scatter_base_" in function.__name__:
            self.reduced += arguments[1].nbytes - arguments[0].nbytes
        return function(*arguments, **keywords or {})


def count(lora, sharded, budget):
    shape = replace(MODELS["tiny"], layers=4, tied=budget == 1)
    training = {"shard_weights": sharded, "tokens_per_micro_batch": budget, "recompute": budget == 1}
    variant = Variant({"training": training} | ({} if lora else {"lora": None}))
    with open_trainer("bf16", shape, "tiny-chat", variant, steps=3) as trainer:
        trainer.score_reference()
        *earlier, last = trainer.steps()
        for step in earlier:  # ZeRO-3 learns the order of the layers first
            trainer.step(step)
        with Received() as received:
            trainer.step(last)
    predicted = step_traffic(trainer.setup.memory_model, len(last.micro_batches))
    return {
        "exact": lora or not sharded,
        "micro_batches": len(last.micro_batches),
        "layer": shape.layer_parameters,
        "counted": [received.gathered, received.reduced],
        "predicted": predicted[:2],
    }


if __name__ == "__main__":
    with ranks.process_group():
        settings = [(True, False, 1), (True, True, 999), (True, True, 1), (False, False, 1), (False, True, 999)]
        cases = [count(*each) for each in settings]
        if ranks.rank() == 0:
            Path(sys.argv[1]).write_text(json.dumps(cases))
