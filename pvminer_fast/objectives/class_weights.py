"""Weights that make examples with rare Codes count for more."""

from collections import Counter
from collections.abc import Sequence, Set

import numpy as np

from pvminer_fast.config import ObjectiveConfig

CAP = 3.0
_RAW_WEIGHT = {
    "inverse_frequency": lambda count: 1 / count,
    "effective_number": lambda count: 0.01 / (1 - 0.99**count),
    "none": lambda count: 1.0,
}


def class_weights(codes: Sequence[Set[str]], objective: ObjectiveConfig) -> np.ndarray:
    """A weight for each example of a whole data set, from the Codes of its gold answer."""
    classes = [own or {""} for own in codes]  # "no annotation" is a class of its own
    counts = Counter(code for own in classes for code in own)
    rarest = np.array([_RAW_WEIGHT[objective.class_weights](min(counts[code] for code in own)) for own in classes])
    raw = rarest**objective.class_weight_power
    return np.minimum(raw / raw.mean(), CAP)
