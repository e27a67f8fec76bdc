"""`python -m pvminer_fast.public_data {phee,persuasion} ORIGINAL OUTPUT`."""

import argparse
import sys
from pathlib import Path

from pvminer_fast.errors import UserError
from pvminer_fast.public_data.conversion import DATA_SETS, checksum, write_data_set


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m pvminer_fast.public_data", description="Convert a public data set. Nothing is downloaded."
    )
    parser.add_argument("name", choices=DATA_SETS)
    parser.add_argument("original", type=Path, help="your clone of the authors' repository")
    parser.add_argument("output", type=Path, help="the folder to write")
    options = parser.parse_args(arguments)
    data_set = DATA_SETS[options.name]
    try:
        splits = data_set.read(options.original)
        write_data_set(splits, data_set.small, options.output)
    except UserError as error:
        sys.exit(f"error: {error}")
    for split, messages in splits.items():
        print(f"{split}: {len(messages):,} messages, {sum(len(message.triples) for message in messages):,} triples")
    if checksum(splits) == data_set.checksum:
        print("These are the messages and triples that the study used.")
    else:
        print(f"warning: these differ from the study's. Is the clone at commit {data_set.commit}?", file=sys.stderr)


if __name__ == "__main__":
    main()
