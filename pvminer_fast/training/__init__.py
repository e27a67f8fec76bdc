"""Model assembly, the ZeRO-3 engine, the reference cache, the loop and checkpoints."""

from pathlib import Path

from pvminer_fast.config import Config
from pvminer_fast.training.process import release_memory, use_growing_segments


def train(config: Config) -> Path:
    """Train, or resume, as `config` says, and return the folder of the adapter or model. Call it on every rank."""
    use_growing_segments()

    # The slow imports wait, so that a mistake in the data is reported first.
    from pvminer_fast.annotations.examples import read_examples

    data = config.data
    paths, train_file = (data.train, data.validation), read_examples(data.train, config)
    rows = train_file, read_examples(data.validation, config) if data.validation else None

    from pvminer_fast.batching.dataset import prepare_examples, training_tokenizer

    tokenizer = training_tokenizer(config, train_file)
    examples, validation = (
        [] if own is None else prepare_examples(own, config, tokenizer, str(path))
        for path, own in zip(paths, rows, strict=True)
    )

    from pvminer_fast.training.job import run_job

    earlier = tokenizer.source.record
    result = run_job(config, tokenizer, train_file.prompt(earlier.prompt if earlier else None), examples, validation)
    release_memory()
    return result
