"""Run on each of four ranks: count the bytes that collectives bring in one real step, beside the prediction."""

import json
import os
import sys
from dataclasses import replace

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cases.our_steps import Variant, open_trainer
from benchmarks.cases.setups import MODELS
from pvminer_fast.costs.traffic import Exchange, step_traffic
from pvminer_fast.training import ranks


class Received(TorchDispatchMode):
    """By the kind of collective and the size of its group."""

    def __init__(self):
        super().__init__()
        self.bytes = dict.fromkeys(("gathered 2", "gathered 4", "reduced 4"), 0)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        for name, kind in (("_allgather_base_", "gathered"), ("_reduce_scatter_base_", "reduced")):
            if name in function.__name__:
                part, whole = sorted(tensor.nbytes for tensor in arguments[:2])
                self.bytes[f"{kind} {whole // part}"] += whole - part
        return function(*arguments, **keywords or {})


def count(lora, sharded, budget, per_node):
    os.environ["LOCAL_SIZE"] = str(per_node)
    shape = replace(MODELS["tiny"], layers=4, tied=budget == 1)
    training = {"shard_weights": sharded, "tokens_per_micro_batch": budget, "recompute": budget == 1}
    variant = Variant({"training": training, "objective": {"name": "sft"}} | ({} if lora else {"lora": None}))
    with open_trainer("fp32", shape, "tiny", variant, steps=3) as trainer:
        *earlier, last = trainer.steps()
        for step in earlier:  # ZeRO-3 learns the order of the layers first
            trainer.step(step)
        with Received() as received:
            trainer.step(last)
        fetches_ahead = trainer.engine.deepspeed.optimizer.parameter_offload.get_param_coordinator().is_complete_trace()
    setup, passes = trainer.setup, len(last.micro_batches)
    traffic = step_traffic(setup.memory_model, passes, Exchange.of(setup.arranger(last.examples)))
    return {
        "exact": lora or not sharded,
        "passes": passes,
        "layer": 4 * shape.layer_parameters,
        "fetches_ahead": fetches_ahead,
        "counted": received.bytes,
        "predicted": {
            "gathered 2": traffic.near_weights.received,
            "gathered 4": traffic.weights.received + traffic.keys.received,
            "reduced 4": traffic.gradients.received + traffic.key_gradients.received,
        },
    }


def count_all(path):
    with ranks.process_group():
        settings = [(True, False, 1, 4), (True, True, 9999, 2), (True, True, 1, 4), (True, True, 1, 2)]
        cases = [count(*each) for each in (*settings, (False, False, 1, 4), (False, True, 9999, 2))]
        ranks.on_first(lambda: path.write_text(json.dumps(cases)))
    sys.exit()
