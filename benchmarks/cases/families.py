"""Other families than Llama's against TRL, on a few layers of real width.

At these widths a CPU would need hours for TRL's whole steps. It trains one pair at a time there, and under the
instruction all pairs cost the same, so its steps here have one pair.
"""

import tempfile
from itertools import islice

from benchmarks.cases.our_steps import VARIANTS, first_step, open_trainer, skip_reference
from benchmarks.cases.peer_steps import Peer, Setting, pairs_by_length, peft_model
from benchmarks.cases.setups import MODELS, WORKLOADS
from benchmarks.harness import device
from benchmarks.harness.recorder import Recorder
from pvminer_fast.planning.workloads import make_examples
from pvminer_fast.training import ranks


def family(recorder: Recorder, model: str, workload: str, one_pair: str, repeats: int) -> None:
    with ranks.process_group():
        shape = MODELS[model]
        named = {"model": model, "layers": shape.layers, "workload": workload}
        with recorder.measuring("family", side="ours", **named) as row:
            row.values = {
                "pairs": WORKLOADS[workload].pairs,
                "first_step": first_step(recorder.precision, shape, one_pair),
            }
            with open_trainer(recorder.precision, shape, workload, VARIANTS["default"], repeats) as trainer:
                skip_reference(trainer)
                row.seconds = [trainer.step(step)["step_seconds"] for step in islice(trainer.steps(), repeats)]
        device.release()
        with recorder.measuring("family", side="trl", **named) as row, tempfile.TemporaryDirectory() as folder:
            pairs = pairs_by_length(make_examples(WORKLOADS[one_pair], shape.vocabulary, 1))
            row.values["pairs"] = len(pairs)
            Peer(peft_model(shape, recorder.dtype), shape, False, folder).train(
                row, [pairs], len(pairs), Setting(1), repeats
            )
