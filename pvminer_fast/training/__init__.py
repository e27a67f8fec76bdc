"""Model assembly, the ZeRO-3 engine, the reference cache, the loop and checkpoints."""

from pathlib import Path

from pvminer_fast.config import Config
from pvminer_fast.training.process import release_memory, use_growing_segments


def train(config: Config) -> Path:
    """Train, or resume, as `config` says, and return the folder of the adapter or model. Call it on every rank."""
    use_growing_segments()

    # The slow imports wait, so that a mistake in the data is reported first.
    from pvminer_fast.annotations.examples import read_examples
    from pvminer_fast.training.trackers import check_installed

    check_installed(config)
    train_file = read_examples(None, config)
    files = {"train": train_file, "validation": config.data.validation and read_examples(None, config, "validation")}

    from pvminer_fast.batching.dataset import prepare_examples, training_tokenizer

    tokenizer = training_tokenizer(config, train_file)
    examples, validation = (
        prepare_examples(own, config, tokenizer, config.data.named(name)) if own else [] for name, own in files.items()
    )

    from pvminer_fast.training.job import run_job

    earlier = tokenizer.source.record
    result = run_job(config, tokenizer, train_file.prompt(earlier.prompt if earlier else None), examples, validation)
    release_memory()
    return result
