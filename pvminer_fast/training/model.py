"""Building the transformers model. When ZeRO-3 holds its weights, they are sharded as they load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from pvminer_fast.models.source import ModelSource
from pvminer_fast.models.weights import load_base
from pvminer_fast.training.engine import deepspeed_config
from pvminer_fast.training.job_setup import Setup


@contextmanager
def _placement(setup: Setup) -> Iterator[None]:
    sharding = HfDeepSpeedConfig(deepspeed_config(setup)) if setup.shards_weights else None
    try:
        yield  # transformers shards for as long as `sharding` is alive
    finally:
        del sharding
        unset_hf_deepspeed_config()


def load_model(source: ModelSource, setup: Setup) -> Any:
    with _placement(setup):
        return load_base(source, setup.dtype, None if setup.shards_weights else {"": setup.device})


def random_model(model_config: Any, setup: Setup) -> Any:
    """The architecture with seeded random weights, for timing and testing without files."""
    torch.manual_seed(setup.config.seed)
    with _placement(setup), torch.device("cpu" if setup.shards_weights else setup.device):
        return AutoModelForCausalLM.from_config(model_config, dtype=setup.dtype)
