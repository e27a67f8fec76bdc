"""What a launcher starts: `deepspeed pvminer_fast/train.py --config CONFIG [key.path=value ...]`."""

import sys

from pvminer_fast.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
