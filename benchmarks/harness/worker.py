"""One case in a process of its own.

The worker imports what its case needs and then waits for its orders on standard input, so that the runner can
start it while an earlier case still has the device.
"""

import importlib
import json
import os
import sys
from pathlib import Path


def main(target: str) -> None:
    module, function = target.split(":")
    measure = getattr(importlib.import_module(module, "benchmarks.cases"), function)
    # Unsloth must be imported before anything that it patches, so a case's own imports come first.
    import torch

    from benchmarks.harness import device
    from benchmarks.harness.recorder import Recorder

    orders = json.load(sys.stdin)
    os.environ.update(orders["environment"])
    if device.ON_GPU:
        torch.cuda.set_device(device.DEVICE)
    recorder = Recorder(Path(orders["results"]), **orders["recorder"])
    measure(recorder, **orders["arguments"])
    sys.stdout.flush()
    os._exit(bool(recorder.failures))  # unloading CUDA and the libraries would take seconds of the device's time


if __name__ == "__main__":
    main(sys.argv[1])
