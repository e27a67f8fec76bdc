"""The config file's schema. docs/config.md describes each key."""

from pvminer_fast.config.loading import load_config, shipped_configs
from pvminer_fast.config.pipeline import PredictConfig
from pvminer_fast.config.root import Config
from pvminer_fast.config.sections import (
    DEFAULT_ALPHA,
    DEFAULT_RANK,
    LoraConfig,
    ObjectiveConfig,
    PairsConfig,
    ReadingConfig,
    TrainingConfig,
)

__all__ = [
    "DEFAULT_ALPHA",
    "DEFAULT_RANK",
    "Config",
    "LoraConfig",
    "ObjectiveConfig",
    "PairsConfig",
    "PredictConfig",
    "ReadingConfig",
    "TrainingConfig",
    "load_config",
    "shipped_configs",
]
