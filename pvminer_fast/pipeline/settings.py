"""The config sections that only `pvminer-fast run` reads."""

from pvminer_fast.schema import Section


class SplitConfig(Section):
    """How `data.train` is divided when no other splits are given."""


class PredictConfig(Section):
    """How answers are generated."""


class ReportConfig(Section):
    """What the report shows."""
