"""What a launcher starts: `deepspeed pvminer_fast/train.py --config CONFIG [key.path=value ...]`."""

import sys
from types import ModuleType

from pvminer_fast import train
from pvminer_fast.cli import program

if __name__ == "__main__":
    program(["train", *sys.argv[1:]])
else:  # importing this file puts it in the place of the function `pvminer_fast.train`, so it must act as that
    sys.modules[__name__].__class__ = type("Callable", (ModuleType,), {"__call__": staticmethod(train)})
